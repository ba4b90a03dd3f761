"""Validates and binds a collective, once for each distinct set of arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from refcomm.algorithms import reductions
from refcomm.algorithms.movements import bind_movement
from refcomm.algorithms.routing import Route
from refcomm.algorithms.shared import TWO_LEVEL, bind_shared, bind_two_levels
from refcomm.algorithms.task import Task
from refcomm.algorithms.wrappers import filled
from refcomm.analysis import agreement
from refcomm.buffers.blocks import HOST, Form, Space
from refcomm.buffers.codecs import Codec, codec_for
from refcomm.buffers.combiners import identity
from refcomm.buffers.cuda import Gpu
from refcomm.buffers.dtypes import NATIVE, Array, DType
from refcomm.config import Settings
from refcomm.core import hints, shapes
from refcomm.core.shapes import Splits
from refcomm.ops import ROOTED_SHARES, Op, ReduceOp, contributors
from refcomm.records.layout import BLOCKED, BOUNDED
from refcomm.records.model import Json
from refcomm.tracker.entries import Signature
from refcomm.transports.base import Fill, Start, Steps

if TYPE_CHECKING:
    from refcomm.transports.team import Team

_PLANS_KEPT = _LABELS_KEPT = 1024
# From this size on, the library's blocking call is faster even where it takes time slices from its peers.
_BULKY_BYTES = 256 << 10

# The operation; the forms of what it reads and, unless in place, of what it writes; the reduce op; the root as a group
# rank; and the split sizes.
Key = tuple[Op, Any, Any, Any, int | None, Splits | None]


class Plan:
    """It knows no line, label, thread or `async_op`."""

    __slots__ = ("_remake", "checked", "fill", "gpu", "may_block", "mode", "signature", "start")

    def __init__(self, signature: Signature, start: Start, checked: bool, may_block: bool) -> None:
        self.signature = signature
        self.start = start
        self.checked = checked
        # Without the check, a rank cannot know that all the others are inside the same call.
        self.may_block = may_block and checked
        self.mode = BLOCKED
        self.gpu: Gpu | None = None
        self.fill: Fill | None = None
        self._remake: tuple[Planner, Key] | None = None

    @property
    def is_on_arrays(self) -> bool:
        return self._remake is not None

    def signed(self, signature: Signature) -> Plan:
        plan = Plan(signature, self.start, self.checked, self.may_block)
        plan.mode, plan.gpu, plan.fill, plan._remake = self.mode, self.gpu, self.fill, self._remake
        return plan

    def on_mpi(self) -> Plan:
        """For when fingerprints differ harmlessly, as when ranks have chosen different transports."""
        return self if self._remake is None else self._remake[0].on_arrays(self._remake[1], on_mpi=True)


class Planner:
    """Makes one group's plans, and keeps them until there are too many."""

    def __init__(self, team: Team, ranks: Sequence[int], rank: int, settings: Settings, oversubscribed: bool) -> None:
        self.plans: dict[object, Any] = {}
        self._team, self._ranks, self._settings = team, ranks, settings
        self._place = shapes.Place(rank, len(ranks), settings.check)
        # Some libraries spin in a blocking call, which on such a host starves the very ranks that they wait for.
        self._oversubscribed = oversubscribed
        # Wraps a `start` in the checks of REFCOMM_VERIFY. It is given a spec's fields, and the two sides' shapes.
        self.verified: Callable[[Start, Space, Json, shapes.Shapes, shapes.Shapes], Start] | None = None
        # Sizes change in real programs, so what does not depend on them is worked out once.
        self._kinds: dict[object, tuple[Signature, Route, Codec | None]] = {}

    def keep(self, key: object, plan: Any) -> Any:
        if len(self.plans) >= _PLANS_KEPT:
            self.plans.clear()
        self.plans[key] = plan
        return plan

    def route(self, space: Space = HOST, pattern: str = "", codec: Codec | None = None, on_mpi: bool = True) -> Route:
        return Route(self._team, self._settings, space, pattern, codec, on_mpi)

    def plain(self, op: Op, start: Start, backend: str = "mpi", **fields: Any) -> Plan:
        """For a collective without arrays."""
        signature = Signature({"op": op.name, "backend": backend, **fields})
        plan = Plan(signature, start, self._settings.check or op.always_checked, not self._oversubscribed)
        plan.mode = BOUNDED if "timeout" in fields else BLOCKED
        return plan

    def on_arrays(self, key: Key, on_mpi: bool = False) -> Plan:
        op, reads, writes, reduce_op, root, splits = key
        place = self._place
        dtype, space, is_flat, inputs, outputs = shapes.read_forms(op, reads, writes, root == place.rank)
        fields, counts, expects = shapes.find_shares(op, inputs, outputs, splits, place)
        if op.reduces and not isinstance(reduce_op, ReduceOp):
            raise TypeError(f"op: expected a refcomm.ReduceOp such as ReduceOp.SUM, got {hints.described(reduce_op)}")
        base, route, codec = self._kind(op, dtype, space, reduce_op, root, on_mpi)

        # Only the check shows that no other rank has split its all_to_all unevenly.
        is_even = op.pattern != "all_to_all" or (place.checks and "sends" not in fields and not on_mpi)
        has_rooted_shares = op.pattern in ROOTED_SHARES
        pairwise = has_rooted_shares or not is_even
        pieces = [*map(math.prod, inputs)] if op.reads_list and op.writes_list and not op.listed else ()
        task = Task(op.pattern, dtype, root or 0, counts, expects, op.listed, pairwise, is_flat, pieces)
        transport, fill, start = self._bind(route, task, codec, op, reduce_op)
        if transport:
            fields["transport"] = transport
        if not route.contributors:
            start = filled(start, identity(dtype, reduce_op))

        if self.verified:
            start = self.verified(start, space, base.fields, inputs, outputs)
        fields["inputs"], fields["outputs"] = (
            (inputs, outputs) if not op.listed else shapes.stacked(op, inputs, outputs)
        )
        sizes = () if has_rooted_shares else (fields.get("shape", ()), fields.get("splits", ()))
        signature = Signature(fields, place.rank, base, (*sizes, transport is None))
        if has_rooted_shares:
            signature.balance = agreement.share_balance(signature.spec, place.rank, task.root, place.size)
        may_block = not self._oversubscribed or sum(counts) * dtype.storage.itemsize >= _BULKY_BYTES
        plan = Plan(signature, start, place.checks, may_block)
        plan.gpu, plan.fill, plan._remake = route.gpu, fill, (self, key)
        return plan

    def on_summary(
        self, op: Op, form: Form, reduce_op: ReduceOp, summary: Array, finish: Callable[[Array], None] | None = None
    ) -> Plan:
        """For a reduction in which the ranks add up a summary of their values, while records and checks see the values.

        It is run on a host array like `summary`, which it sums in place and hands to `finish`, and on the flat values.
        """
        (dtype, shape, space, _), task = form, Task(op.pattern, NATIVE[summary.dtype], 0, (summary.size,))
        base, route, codec = self._kind(op, task.dtype, HOST, ReduceOp.SUM, None, False)
        transport, fill, add = self._bind(route, task, codec, op, ReduceOp.SUM)
        fields = base.fields | {"dtype": dtype.name, "device": space.name, "reduce_op": reduce_op.name}
        fields |= {"inputs": [shape], "outputs": [()]} | ({"transport": transport} if transport else {})

        def reduce(values: Array, summary: Array, blocking: bool) -> Steps:
            yield from add(summary, summary, blocking)
            if finish:
                finish(summary)

        start = self.verified(reduce, HOST, fields, [shape], [()]) if self.verified else reduce
        plan = Plan(
            Signature(fields),
            lambda summary, values, blocking: start(values, summary, blocking),
            self._place.checks,
            not self._oversubscribed,
        )
        plan.fill = fill
        return plan

    def _bind(
        self, route: Route, task: Task, codec: Codec | None, op: Op, reduce_op: ReduceOp | None
    ) -> tuple[str | None, Fill | None, Start]:
        """What carries the data if that is not the library alone, what must come before the check, and the start."""
        if shared := bind_shared(route, task, reduce_op if codec else None):
            return shared
        if codec is None:
            return None, None, bind_movement(route, task)
        size, is_copied = self._settings.segment_size, bool(codec.to_wire or op.reads_list)
        sizes = (size, size) if size else reductions.segment_bytes(route, is_copied)
        inner = bind_two_levels(route, task, codec)
        return TWO_LEVEL if inner else None, None, reductions.bind_reduction(route, task, codec, sizes, inner)

    def _kind(self, *kind: Any) -> tuple[Signature, Route, Codec | None]:
        return self._kinds.get(kind) or self._kinds.setdefault(kind, self._describe(*kind))

    def _describe(
        self, op: Op, dtype: DType, space: Space, reduce_op: Any, root: int | None, on_mpi: bool
    ) -> tuple[Signature, Route, Codec | None]:
        rank, size, _ = self._place
        codec = codec_for(dtype, reduce_op, contributors(op.pattern, rank, size)) if op.reduces else None
        if op.pattern == "exscan" and reduce_op is ReduceOp.AVG:
            raise ValueError("op: ReduceOp.AVG has no identity for an exclusive scan's first rank; use SUM and divide")
        route = self.route(space, op.pattern, codec, on_mpi)
        fields: Json = {"op": op.name, "backend": route.transport.name, "dtype": dtype.name, "device": space.name}
        fields |= {"reduce_op": reduce_op.name} if codec else {}
        fields |= {} if root is None else {"root": self._ranks[root]}
        fields |= {"by_ucc_pointer": True} if route.by_ucc_pointer else {}
        return Signature(fields), route, codec


def labelled(signature: Signature, label: object) -> Signature:
    if not isinstance(label, str):
        raise TypeError(f"label: expected a str or None, got {label!r}")
    return _labelled(signature, label)


@lru_cache(maxsize=_LABELS_KEPT)
def _labelled(signature: Signature, label: str) -> Signature:
    return Signature({"label": str(label)}, base=signature, agreed=agreement.digest(str(label)))
