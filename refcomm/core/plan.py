"""Checks a collective's arrays against each other and plans the call, once for each distinct set of arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from refcomm import ops
from refcomm.algorithms.riding import Ride
from refcomm.algorithms.routing import route
from refcomm.algorithms.transfer import Buffers, Movement, Mover, Reduction
from refcomm.buffers.buffer import HOST, Buffer
from refcomm.buffers.codecs import Codec, codec_for
from refcomm.buffers.cuda import Gpu
from refcomm.buffers.dtypes import UINT8, DType
from refcomm.ops import Op
from refcomm.records.layout import BLOCKED, BOUNDED
from refcomm.records.model import Json
from refcomm.tracker.tracker import Signature
from refcomm.transports.base import Backend

if TYPE_CHECKING:
    from refcomm.transports.team import Team

Splits = tuple[tuple[int, ...] | None, tuple[int, ...] | None]

_MIB = 1 << 20
# From this size on, the library's blocking call is faster even where it takes time slices from its peers.
_BULKY_BYTES = 256 << 10


@dataclass(frozen=True)
class Setting:
    """What a plan needs to know about its group."""

    team: Team
    ranks: Sequence[int]
    rank: int
    check: bool
    one_host: bool
    text_limit: int
    gpu_transfer: str
    segment_size: int | None
    # Whether arrays agree if their element counts do, as in PyTorch.
    by_count: bool = False


class Plan(Signature):
    """`move` runs when all fingerprints are equal, and `move_anyway`, on MPI, if they differ harmlessly."""

    __slots__ = ("carrier", "checked", "gpu", "is_bulky", "mode", "move", "move_anyway", "ride")

    def __init__(self, setting: Setting, op: Op, spec: Json, move: Mover, move_anyway: Mover | None = None) -> None:
        super().__init__({"op": op.name, "backend": "mpi", **spec}, setting.rank, setting.text_limit)
        # The owner of `move`, for arrays on the host.
        self.carrier: Movement | Reduction | None = None
        self.ride: Ride | None = None
        self.is_bulky = False
        self.mode = BOUNDED if "timeout" in spec else BLOCKED
        self.checked = setting.check or op.always_checked
        self.move_anyway = move_anyway or move
        self.move = move
        self.gpu: Gpu | None = None


def check_label(label: object) -> Json:
    if label is not None and not isinstance(label, str):
        raise TypeError(f"label: expected a str or None, got {label!r}")
    return {} if label is None else {"label": str(label)}


def plan_collective(
    setting: Setting,
    op: Op,
    inputs: Buffers,
    outputs: Buffers,
    label: Any,
    reduce_op: Any,
    root: int | None,
    splits: Splits | None,
) -> Plan:
    """`root` is a group rank."""
    dtype = _common_dtype(op, inputs, outputs)
    # Split sizes count rows, so they need the real shapes.
    flat = setting.by_count and not (splits and any(splits))
    reads, writes = (_flattened(inputs), _flattened(outputs)) if flat else (inputs, outputs)
    spec, counts, expects = _LAYOUTS[op.pattern](setting, op, reads, writes, splits)
    spec = {"dtype": dtype.name, **check_label(label), **spec}
    spec |= {"inputs": _recorded_shapes(op, inputs), "outputs": _recorded_shapes(op, outputs)}
    if root is not None:
        spec["root"] = setting.ranks[root]
    codec = codec_for(dtype, reduce_op, len(setting.ranks)) if op.reduces else None
    gpu = _common_gpu(op, inputs, outputs)
    chosen = route(setting.team, gpu, op.pattern, codec, setting.gpu_transfer, setting.check)
    spec |= {"backend": chosen.backend.name, "device": (gpu or HOST).name}
    spec |= {"reduce_op": reduce_op.name} if codec else {}
    spec |= {"by_ucc_pointer": True} if chosen.by_ucc_pointer else {}
    may_ride = op is ops.ALL_REDUCE and setting.check and chosen.backend is setting.team.mpi
    ride = Ride.offer(setting.team.ballot, codec, setting.rank, inputs[0].size) if codec and may_ride else None
    spec |= {"rides": True} if ride else {}

    def carrier(backend: Backend, same_fingerprint: bool) -> Movement | Reduction:
        if codec:
            return Reduction(backend, codec, _segments(setting, op, backend, codec), setting.rank, root or 0, counts)
        alike = same_fingerprint and "sends" not in spec
        return Movement(backend, chosen.mpi, dtype, setting.rank, root or 0, counts, expects, op.listed, alike)

    usual = carrier(chosen.backend, setting.check)
    plan = Plan(setting, op, spec, getattr(ride or usual, op.pattern), getattr(carrier(chosen.mpi, False), op.pattern))
    plan.gpu, plan.carrier, plan.ride = gpu, None if gpu else usual, ride
    plan.is_bulky = (sum(counts) or sum(buffer.size for buffer in inputs)) * dtype.storage.itemsize >= _BULKY_BYTES
    return plan


def _segments(setting: Setting, op: Op, backend: Backend, codec: Codec) -> tuple[int, int]:
    """The elements of a segment, where calls do not block and where they do. docs/performance.md gives the reasons."""
    if setting.segment_size:
        sizes = setting.segment_size, setting.segment_size
    elif not setting.one_host:
        sizes = (min(max(len(setting.ranks) // 2, 1), 16) * _MIB,) * 2
    elif codec.encode or ops.names_a_list(op.reads):
        sizes = _MIB, _MIB
    else:
        sizes = 4 * _MIB, (16 if backend.name == "mpi" else 4) * _MIB
    return sizes[0] // codec.wire.itemsize, sizes[1] // codec.wire.itemsize


def plan_barrier(setting: Setting, spec: Json) -> Plan:
    backend = setting.team.backends["cpu"]
    movement = Movement(backend, setting.team.mpi, UINT8, setting.rank)
    plan = Plan(setting, ops.BARRIER, {"backend": backend.name, **spec}, movement.barrier)
    plan.carrier = movement
    return plan


def parse_splits(sizes: Any, name: str) -> tuple[int, ...] | None:
    try:
        return None if sizes is None else tuple(map(operator.index, sizes)) or None
    except TypeError:
        raise TypeError(f"{name}: expected a list of whole numbers, got {sizes!r}") from None


Layout = tuple[Json, Sequence[int], Sequence[int]]


def _in_place(setting: Setting, op: Op, inputs: Buffers, outputs: Buffers, splits: Splits | None) -> Layout:
    return {"shape": [_squeezed(buffer) for buffer in inputs]}, (), ()


def _gathering(setting: Setting, op: Op, inputs: Buffers, outputs: Buffers, splits: Splits | None) -> Layout:
    return _shared_out(setting, op, inputs, op.reads, outputs, op.writes)


def _scattering(setting: Setting, op: Op, inputs: Buffers, outputs: Buffers, splits: Splits | None) -> Layout:
    return _shared_out(setting, op, outputs, op.writes, inputs, op.reads)


def _shared_out(setting: Setting, op: Op, own: Buffers, own_name: str, whole: Buffers, whole_name: str) -> Layout:
    """`own` is this rank's share, and `whole` holds every rank's. Off the root of a rooted call, it is empty."""
    size, count = len(setting.ranks), sum(buffer.size for buffer in own)
    even: Layout = ({"shape": [_squeezed(buffer) for buffer in own]}, [count] * size, ())
    if op is ops.ALL_GATHER_COALESCED:
        for index, buffer in enumerate(whole):
            rank, place = divmod(index, len(own))
            _expect_alike(buffer, f"{whole_name}[{rank}][{place}]", own[place], f"{own_name}[{place}]")
    elif not op.listed:
        if whole[0].size != size * count:
            raise ValueError(
                f"{whole_name}: expected {size * count} elements ({size} ranks x {count} in {own_name}), "
                f"got {whole[0].size} in shape {list(whole[0].shape)}"
            )
    elif whole or op.pattern not in ("gather", "scatter"):
        _expect_one_each(whole, whole_name, size)
        for rank in range(size) if op.pattern in ("gather", "scatter") else (setting.rank,):
            _expect_alike(whole[rank], f"{whole_name}[{rank}]", own[0], own_name)
        counts = [buffer.size for buffer in whole]
        if op.pattern not in ("gather", "scatter") and any(_squeezed(b) != _squeezed(whole[0]) for b in whole):
            return {"splits": counts}, counts, ()
    return even


def _exchanging(setting: Setting, op: Op, inputs: Buffers, outputs: Buffers, splits: Splits | None) -> Layout:
    size = len(setting.ranks)
    if splits is None:
        _expect_one_each(inputs, op.reads, size)
        _expect_one_each(outputs, op.writes, size)
        sends, expects = [buffer.size for buffer in inputs], [buffer.size for buffer in outputs]
    else:
        sends = _split_rows(inputs[0], "input", splits[0], size)
        expects = _split_rows(outputs[0], "output", splits[1], size)
    even = splits == (None, None)
    # With splits and the check on, every rank hears of this rank's disagreement with itself.
    if sends[setting.rank] != expects[setting.rank] and (even or not setting.check):
        raise ValueError(
            f"{op.writes}: expected room for the {sends[setting.rank]} elements that this rank sends itself, "
            f"got {expects[setting.rank]}"
        )
    return {"shape": [_squeezed(inputs[0])]} if even else {"sends": sends, "expects": expects}, sends, expects


_LAYOUTS = {
    **dict.fromkeys(("broadcast", "all_reduce", "reduce"), _in_place),
    **dict.fromkeys(("all_gather", "gather"), _gathering),
    **dict.fromkeys(("scatter", "reduce_scatter"), _scattering),
    "all_to_all": _exchanging,
}


def _split_rows(buffer: Buffer, name: str, sizes: tuple[int, ...] | None, size: int) -> list[int]:
    rows, row = (buffer.shape[0], math.prod(buffer.shape[1:])) if buffer.shape else (1, 1)
    if sizes is None:
        if rows % size:
            raise ValueError(
                f"{name}: expected a first axis that divides among {size} ranks, got shape {list(buffer.shape)}"
            )
        return [rows // size * row] * size
    if len(sizes) != size or min(sizes) < 0 or sum(sizes) != rows:
        raise ValueError(
            f"{name}_split_sizes: expected {size} sizes, none negative, that add up to the {rows} rows of {name}, "
            f"got {list(sizes)}"
        )
    return [count * row for count in sizes]


def _common_dtype(op: Op, inputs: Buffers, outputs: Buffers) -> DType:
    if not inputs and not outputs:
        raise ValueError(f"{op.reads}: expected at least one array, got none")
    first = (inputs or outputs)[0].dtype
    for name, buffers in ((op.reads, inputs), (op.writes, outputs)):
        for index, buffer in enumerate(buffers):
            if buffer.dtype.name != first.name:
                where = f"{name}[{index}]" if len(buffers) > 1 else name
                raise ValueError(
                    f"{where}: expected dtype {first.name}, as the call's other arrays have, got {buffer.dtype.name}"
                )
    return first


def _common_gpu(op: Op, inputs: Buffers, outputs: Buffers) -> Gpu | None:
    first = (inputs or outputs)[0].space
    for name, buffers in ((op.reads, inputs), (op.writes, outputs)):
        for index, buffer in enumerate(buffers):
            if buffer.space is not first:
                where = f"{name}[{index}]" if len(buffers) > 1 else name
                raise ValueError(
                    f"{where}: expected an array on {first.name}, like the others, got one on {buffer.space.name}"
                )
    return first if isinstance(first, Gpu) else None


def _flattened(buffers: Buffers) -> Any:
    return [SimpleNamespace(size=buffer.size, shape=(buffer.size,)) for buffer in buffers]


def _squeezed(buffer: Buffer) -> list[int]:
    return [length for length in buffer.shape if length != 1]


def _expect_one_each(buffers: Buffers, name: str, size: int) -> None:
    if len(buffers) != size:
        raise ValueError(f"{name}: expected {size} arrays, one for each rank of the group, got {len(buffers)}")


def _expect_alike(buffer: Buffer, name: str, model: Buffer, model_name: str) -> None:
    """A flat array may stand for any shape of its size. Two other shapes would be a silent reinterpretation."""
    shapes = _squeezed(buffer), _squeezed(model)
    if buffer.size != model.size or (shapes[0] != shapes[1] and min(map(len, shapes)) > 1):
        raise ValueError(f"{name}: expected shape {list(model.shape)}, as {model_name} has, got {list(buffer.shape)}")


def _recorded_shapes(op: Op, buffers: Buffers) -> list[list[int]]:
    """As PyTorch records them: equal shares as one stacked shape."""
    shapes = [list(buffer.shape) for buffer in buffers]
    stacks = op.listed and op.pattern != "all_to_all" and len(shapes) > 1 and shapes.count(shapes[0]) == len(shapes)
    return [[len(shapes), *shapes[0]]] if stacks else shapes
