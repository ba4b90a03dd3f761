"""One description of each operation, read by validation, the check, the algorithms, the tracer and the analyzer."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field


class ReduceOp(enum.Enum):
    """How a reduction combines the ranks' values.

    Attributes:
        SUM: The sum. For bools, it is their OR.
        AVG: The mean, of float or complex values.
        PRODUCT: The product. For bools, it is their AND.
        MIN: The least value, of any but complex ones. A NaN is kept.
        MAX: The greatest value, of any but complex ones. A NaN is kept.
        BAND: The bitwise AND of integers or bools.
        BOR: The bitwise OR of integers or bools.
        BXOR: The bitwise exclusive OR of integers or bools.

    Examples:
        >>> x = np.array([1.0, 8.0]) if rank == 0 else np.array([3.0, 2.0])
        >>> dist.all_reduce(x, dist.ReduceOp.MAX)
        >>> x
        array([3., 8.])
    """

    SUM = enum.auto()
    AVG = enum.auto()
    PRODUCT = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    BAND = enum.auto()
    BOR = enum.auto()
    BXOR = enum.auto()

    # Enum hashes in Python, and every reduction looks its plan up by this.
    __hash__ = object.__hash__


@dataclass(eq=False, slots=True)
class Op:
    """An operation.

    `pattern` is the transport's call that carries it. `reads` and `writes` name the public function's
    array arguments; an operation that works in place has the same name in both. `root` names its root or peer.
    """

    name: str
    pattern: str
    reads: str = ""
    writes: str = ""
    root: str = ""
    # The global rank that is the root if none is given.
    default_root: int | None = None
    reduces: bool = False
    # Whether each rank's share is an array of its own, rather than a part of one array.
    listed: bool = False
    # Checked under REFCOMM_CHECK=0 too, because the check is what the operation consists of.
    always_checked: bool = False
    # Whether arrays agree if their element counts do, as in PyTorch.
    by_count: bool = False
    in_place: bool = field(init=False)
    reads_list: bool = field(init=False)
    writes_list: bool = field(init=False)

    def __post_init__(self) -> None:
        self.in_place = self.reads == self.writes
        self.reads_list, self.writes_list = names_a_list(self.reads), names_a_list(self.writes)

    @property
    def node(self) -> str:
        """The name in a traced graph, as PyTorch spells its own: `allreduce_`, `reduce_scatter_`, `alltoall_`."""
        return self.name.replace("all_", "all", 1).replace("to_all", "toall") + "_"


def contributors(pattern: str, rank: int, size: int) -> int:
    """How many ranks, from the first on, have their values in this rank's result of a reduction."""
    return rank + 1 if pattern == "scan" else rank if pattern == "exscan" else size


def names_a_list(argument: str) -> bool:
    """Whether an operation's `reads` or `writes` is a list of arrays."""
    return argument.endswith(("list", "lists", "tensors"))


BROADCAST = Op("broadcast", "broadcast", "tensor", "tensor", "src")
ALL_REDUCE = Op("all_reduce", "all_reduce", "tensor", "tensor", reduces=True)
ALL_REDUCE_COALESCED = Op("all_reduce_coalesced", "all_reduce", "tensors", "tensors", reduces=True)
ALL_REDUCE_VALUE = Op("all_reduce_value", "all_reduce", "value", "value", reduces=True)
EXACT_SUM = Op("exact_sum", "all_reduce", reads="array", reduces=True)
REDUCE = Op("reduce", "reduce", "tensor", "tensor", "dst", reduces=True)
SCAN = Op("scan", "scan", "tensor", "tensor", reduces=True)
EXSCAN = Op("exscan", "exscan", "tensor", "tensor", reduces=True)
ALL_GATHER = Op("all_gather", "all_gather", "tensor", "tensor_list", listed=True)
ALL_GATHER_SINGLE = Op("all_gather_single", "all_gather", "input_tensor", "output_tensor")
ALL_GATHER_COALESCED = Op("all_gather_coalesced", "all_gather", "input_tensor_list", "output_tensor_lists")
GATHER = Op("gather", "gather", "tensor", "gather_list", "dst", 0, listed=True)
SCATTER = Op("scatter", "scatter", "scatter_list", "tensor", "src", 0, listed=True)
REDUCE_SCATTER = Op("reduce_scatter", "reduce_scatter", "input_list", "output", reduces=True, listed=True)
REDUCE_SCATTER_SINGLE = Op("reduce_scatter_single", "reduce_scatter", "input", "output", reduces=True)
ALL_TO_ALL = Op("all_to_all", "all_to_all", "input_tensor_list", "output_tensor_list", listed=True)
ALL_TO_ALL_SINGLE = Op("all_to_all_single", "all_to_all", "input", "output")
BARRIER = Op("barrier", "barrier")
MONITORED_BARRIER = Op("monitored_barrier", "barrier", always_checked=True)
NEW_GROUP = Op("new_group", "barrier", always_checked=True)
GROUP_FROM_COMM = Op("group_from_comm", "barrier", always_checked=True)
ASSERT_REPLICATED = Op("assert_replicated", "all_gather", always_checked=True)

BROADCAST_OBJECT_LIST = Op("broadcast_object_list", "broadcast")
ALL_GATHER_OBJECT = Op("all_gather_object", "all_gather")
GATHER_OBJECT = Op("gather_object", "gather")
SCATTER_OBJECT_LIST = Op("scatter_object_list", "scatter")

SEND = Op("send", "send", reads="tensor", root="dst")
RECV = Op("recv", "recv", writes="tensor", root="src")
SENDRECV = Op("sendrecv", "sendrecv", "send_tensor", "recv_tensor")
# It is recorded as two messages.
SENDRECV_SEND = Op("sendrecv", "send", reads="send_tensor", root="dst")
SENDRECV_RECV = Op("sendrecv", "recv", writes="recv_tensor", root="src")
SEND_OBJECT_LIST = Op("send_object_list", "send", root="dst")
RECV_OBJECT_LIST = Op("recv_object_list", "recv", root="src")

# By an operation's name in a record.
PATTERNS = {op.name: op.pattern for op in list(globals().values()) if isinstance(op, Op)}
# In these patterns, no rank but the root knows the size of another's share.
ROOTED_SHARES = ("gather", "scatter")
