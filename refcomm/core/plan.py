"""Validates and binds a collective, once for each distinct set of arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from refcomm.algorithms import reductions
from refcomm.algorithms.movements import bind_movement
from refcomm.algorithms.routing import Route
from refcomm.algorithms.task import Task
from refcomm.buffers.blocks import HOST, Form, Space
from refcomm.buffers.codecs import Codec, codec_for
from refcomm.buffers.cuda import Gpu
from refcomm.buffers.dtypes import Array
from refcomm.config import Settings
from refcomm.core import shapes
from refcomm.core.shapes import Splits
from refcomm.ops import Op, ReduceOp
from refcomm.records.layout import BLOCKED, BOUNDED
from refcomm.records.spec import Spec
from refcomm.tracker.entries import Signature
from refcomm.transports.base import Start

if TYPE_CHECKING:
    from refcomm.transports.team import Team

_PLANS_KEPT = 1024
# From this size on, the library's blocking call is faster even where it takes time slices from its peers.
_BULKY_BYTES = 256 << 10


class Plan:
    """It knows no line, label, thread or `async_op`."""

    __slots__ = ("checked", "gpu", "may_block", "mode", "on_mpi", "signature", "slot", "start")

    def __init__(self, signature: Signature, start: Start, checked: bool, may_block: bool) -> None:
        self.signature = signature
        self.start = start
        self.checked = checked
        self.may_block = may_block
        self.mode = BOUNDED if signature.spec.timeout else BLOCKED
        self.gpu: Gpu | None = None
        # For an eager all_reduce: gives where the values go before the check.
        self.slot: Callable[[], Array] | None = None
        # Binds the call anew for when fingerprints differ harmlessly, as when ranks have chosen different transports.
        self.on_mpi: Callable[[], Start] | None = None


class Planner:
    """Makes one group's plans, and keeps the latest."""

    def __init__(
        self, team: Team, ranks: Sequence[int], rank: int, settings: Settings, one_host: bool, oversubscribed: bool
    ) -> None:
        self.plans: dict[object, Any] = {}
        self._ranks, self._settings, self._one_host = ranks, settings, one_host
        self._place = shapes.Place(rank, len(ranks), settings.check)
        # Some libraries spin in a blocking call, which on such a host starves the very ranks that they wait for.
        self._oversubscribed = oversubscribed

        @cache
        def route(
            space: Space = HOST, pattern: str = "barrier", codec: Codec | None = None, on_mpi: bool = True
        ) -> Route:
            return Route(team, settings, space, pattern, codec, on_mpi)

        self.route = route

    def keep(self, key: object, plan: Any) -> Any:
        if len(self.plans) >= _PLANS_KEPT:
            self.plans.clear()
        self.plans[key] = plan
        return plan

    def plain(self, op: Op, start: Start, backend: str = "mpi", **fields: Any) -> Plan:
        """For a collective without arrays."""
        signature = Signature(Spec(op=op.name, backend=backend, **fields), self._place.rank)
        return Plan(signature, start, self._settings.check or op.always_checked, not self._oversubscribed)

    def on_arrays(
        self, op: Op, reads: Any, writes: Any, reduce_op: Any, root: int | None, splits: Splits | None
    ) -> Plan:
        """`reads` and `writes` are the forms of the two sides, and `root` is a group rank."""
        inputs: Sequence[Form] = reads if op.reads_list else (reads,)
        outputs: Sequence[Form] = writes if op.writes_list else (writes,)
        place, check = self._place, self._settings.check
        dtype, _, space, _ = shapes.common_form(op, inputs, outputs, root == place.rank)
        ins, outs = [form[1] for form in inputs], [form[1] for form in outputs]
        fields, counts, expects = shapes.find_shares(op, ins, outs, splits, place)
        codec = None
        if op.reduces:
            if not isinstance(reduce_op, ReduceOp):
                raise TypeError(f"op: expected a refcomm.ReduceOp such as ReduceOp.SUM, got {reduce_op!r}")
            codec, fields["reduce_op"] = codec_for(dtype, reduce_op, place.size), reduce_op.name
        if root is not None:
            fields["root"] = self._ranks[root]

        all_alike = op.pattern != "all_to_all" or (check and "sends" not in fields)
        is_flat = (not ins or (len(ins) == 1 and inputs[0][3])) and (not outs or (len(outs) == 1 and outputs[0][3]))
        task = Task(op.pattern, dtype, root or 0, counts, expects, op.listed, all_alike, is_flat)
        route = self.route(space, op.pattern, codec, False)
        may_be_eager = op.pattern == "all_reduce" and check and not op.reads_list
        eager = reductions.bind_eager(route, task, reduce_op) if may_be_eager else None
        if eager:
            fields["rides"] = True
        if route.by_ucc_pointer:
            fields["by_ucc_pointer"] = True

        spec = Spec(
            op=op.name, backend=route.transport.name, dtype=dtype.name, device=space.name,
            inputs=shapes.recorded(op, ins), outputs=shapes.recorded(op, outs), **fields,
        )  # fmt: skip
        may_block = not self._oversubscribed or sum(counts) * dtype.storage.itemsize >= _BULKY_BYTES
        start = eager[1] if eager else self._bind(op, route, task, codec)
        plan = Plan(Signature(spec, place.rank), start, check, may_block)
        plan.gpu, plan.slot = route.gpu, eager[0] if eager else None
        plan.on_mpi = lambda: self._bind(
            op, self.route(space, op.pattern, codec), task._replace(all_alike=op.pattern != "all_to_all"), codec
        )
        return plan

    def _bind(self, op: Op, route: Route, task: Task, codec: Codec | None) -> Start:
        if codec is None:
            return bind_movement(route, task)
        size = self._settings.segment_size
        sizes = (
            (size, size)
            if size
            else reductions.segment_bytes(route, self._one_host, bool(codec.encode or op.reads_list))
        )
        return reductions.bind_reduction(route, task, codec, sizes)


def labelled(signature: Signature, label: object, group_rank: int) -> Signature:
    if not isinstance(label, str):
        raise TypeError(f"label: expected a str or None, got {label!r}")
    return _labelled(signature, str(label), group_rank)


@lru_cache(maxsize=_PLANS_KEPT)
def _labelled(signature: Signature, label: str, group_rank: int) -> Signature:
    return Signature(signature.spec.replace(label=label), group_rank)
