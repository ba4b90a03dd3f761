"""Collective communication with the API of torch.distributed: the right answer, or an error that names the rank.

Only what `__all__` lists is public. The submodules are not.

PYTEST_DONT_REWRITE: pytest takes any package with a plugin for test code, and warns if it is imported already.
"""

from refcomm._version import __version__
from refcomm.api.barriers import barrier, monitored_barrier
from refcomm.api.gpus import select_gpu
from refcomm.api.groups import (
    get_backend,
    get_global_rank,
    get_group_rank,
    get_process_group_ranks,
    group_from_comm,
    new_group,
    new_subgroups,
    new_subgroups_by_enumeration,
)
from refcomm.api.movements import (
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    all_gather_single,
    all_to_all,
    all_to_all_single,
    broadcast,
    gather,
    scatter,
)
from refcomm.api.numbers import all_reduce_value, exact_sum
from refcomm.api.objects import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from refcomm.api.point_to_point import P2POp, batch_isend_irecv, irecv, isend, recv, send, sendrecv
from refcomm.api.reductions import (
    all_reduce,
    all_reduce_coalesced,
    reduce,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scan,
)
from refcomm.api.replicas import assert_replicated
from refcomm.api.world import (
    GroupMember,
    destroy_process_group,
    dump_trace,
    get_local_rank,
    get_rank,
    get_world_size,
    group,
    init_process_group,
    is_initialized,
)
from refcomm.commtensor.tensor import CommTensor
from refcomm.core.point_to_point import NO_PEER
from refcomm.core.work import Work
from refcomm.errors import (
    BufferMisuseError,
    CollectiveMismatchError,
    DeadlockError,
    DistBackendError,
    DistError,
    DistTimeoutError,
    MonitoredBarrierError,
    NonFiniteError,
    PeerExitedError,
)
from refcomm.ops import ReduceOp
from refcomm.runtime.world import ProcessGroup
from refcomm.tracing.trace import trace
from refcomm.tracker.log import register_logger

__all__ = [
    "NO_PEER",
    "BufferMisuseError",
    "CollectiveMismatchError",
    "CommTensor",
    "DeadlockError",
    "DistBackendError",
    "DistError",
    "DistTimeoutError",
    "GroupMember",
    "MonitoredBarrierError",
    "NonFiniteError",
    "P2POp",
    "PeerExitedError",
    "ProcessGroup",
    "ReduceOp",
    "Work",
    "__version__",
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_reduce_value",
    "all_to_all",
    "all_to_all_single",
    "assert_replicated",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "destroy_process_group",
    "dump_trace",
    "exact_sum",
    "gather",
    "gather_object",
    "get_backend",
    "get_global_rank",
    "get_group_rank",
    "get_local_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_size",
    "group",
    "group_from_comm",
    "init_process_group",
    "irecv",
    "is_initialized",
    "isend",
    "monitored_barrier",
    "new_group",
    "new_subgroups",
    "new_subgroups_by_enumeration",
    "recv",
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "register_logger",
    "scan",
    "scatter",
    "scatter_object_list",
    "select_gpu",
    "send",
    "send_object_list",
    "sendrecv",
    "trace",
]
