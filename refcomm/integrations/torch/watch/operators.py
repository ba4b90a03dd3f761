"""PyTorch's communication operators, which every backend is called through, and what the record says of each."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

from refcomm.records.layout import COLLECTIVE, RECV, SEND
from refcomm.records.model import Json

_Known = tuple[str, int | None, int | None]
# Variants that send the same data have one name, because ranks may mix them. Then come the arguments that hold
# what a rank gives and what it gets.
_KNOWN: dict[str, _Known] = {
    "allreduce_": ("all_reduce", 0, None),
    "allreduce_coalesced_": ("all_reduce", 0, None),
    "broadcast_": ("broadcast", 0, None),
    "reduce_": ("reduce", 0, None),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 0),
    "gather_": ("gather", 1, 0),
    "gather_into_tensor_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all", 1, 0),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
}
_REDUCTIONS = {int(value): name for name, value in ReduceOp.RedOpType.__members__.items()}
_HOST = torch.device("cpu")
_shape = attrgetter("shape")

Shapes = tuple[torch.Size, ...]


class Arguments(NamedTuple):
    """All that a spec is made from. A call makes a plain tuple of these, to look its spec up."""

    dtype: torch.dtype | None
    device: torch.device
    inputs: Shapes
    outputs: Shapes
    reduce_op: int | None
    root: int | None
    splits: tuple[tuple[int, ...], ...]


class Operator:
    """The attributes that end in `_at` are places among the arguments. PyTorch leaves trailing defaults out."""

    def __init__(self, schema: Any) -> None:
        self.qualified: str = schema.name.removeprefix("c10d::")
        # One that a later PyTorch adds is numbered and compared by its name alone.
        known: _Known = _KNOWN.get(self.qualified, (self.qualified.strip("_"), None, None))
        self.name, self._inputs_at, self._outputs_at = known
        self.kind = {"send": SEND, "recv": RECV}.get(self.name, COLLECTIVE)
        places = {argument.name: place for place, argument in enumerate(schema.arguments)}
        self.group_at: int = places["process_group"]
        self.peer_at: int | None = places.get("dst", places.get("src"))
        self.tag_at: int = places.get("tag", 0)
        self._async_at: int = places.get("async_op", len(places))
        self._reduce_op_at = places.get("reduce_op") if _tells_reduce_ops() else None
        self._root_at = places.get("root_rank")
        self._splits_at = [places[name] for name in ("input_split_sizes", "output_split_sizes") if name in places]
        self.returns_work = bool(schema.returns)

    def is_blocking(self, arguments: Sequence[Any]) -> bool:
        return not self.returns_work or (len(arguments) > self._async_at and not arguments[self._async_at])

    def read(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        inputs = () if self._inputs_at is None else _tensors(arguments[self._inputs_at])
        outputs = () if self._outputs_at is None else _tensors(arguments[self._outputs_at])
        some = (data := inputs or outputs) or _tensors(arguments[0])
        return (
            data[0].dtype if data else None,
            some[0].device if some else _HOST,
            tuple(map(_shape, inputs)),
            tuple(map(_shape, outputs)) if outputs else (),
            # The slowest step of all, and slower still as an attribute.
            None if self._reduce_op_at is None else arguments[self._reduce_op_at]._get_method("op")(),
            None if self._root_at is None else arguments[self._root_at],
            tuple(tuple(arguments[place]) for place in self._splits_at) if self._splits_at else (),
        )

    def tensors(self, arguments: Sequence[Any], is_root: bool) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """Those that this rank's call reads, and those that it writes."""
        inputs, outputs = (() if at is None else _tensors(arguments[at]) for at in (self._inputs_at, self._outputs_at))
        if self.name == "broadcast":
            return (inputs, ()) if is_root else ((), inputs)
        # Gloo's reduce writes on every rank.
        return inputs, inputs if self.name in ("all_reduce", "reduce") else outputs

    def storages(self, arguments: Sequence[Any]) -> list[int]:
        """Those of the tensors that a functional collective would wait for."""
        place = self._inputs_at if self._outputs_at is None else self._outputs_at
        return [] if place is None else storages_of(_tensors(arguments[place]))

    def describe(self, given: Arguments, ranks: Sequence[int]) -> Json:
        """A spec's fields. Backends move flat memory, so ranks must agree on element counts and not on shapes."""
        fields: Json = {"op": self.name, "device": given.device.type}
        if given.dtype is not None:
            fields["dtype"] = str(given.dtype).removeprefix("torch.")
            fields |= {"inputs": list(map(list, given.inputs)), "outputs": list(map(list, given.outputs))}
            fields |= self._counts(given, len(ranks))
        if given.reduce_op is not None:
            fields["reduce_op"] = _REDUCTIONS.get(given.reduce_op, str(given.reduce_op))
        if given.root is not None:
            fields["root"] = ranks[given.root] if 0 <= given.root < len(ranks) else given.root
        return fields

    def _counts(self, given: Arguments, size: int) -> Json:
        inputs, outputs = ([math.prod(shape) for shape in shapes] for shapes in (given.inputs, given.outputs))
        if self.name == "all_to_all":
            if given.splits:
                inputs = _pieces(given.inputs[0], given.splits[0], size)
                outputs = _pieces(given.outputs[0], given.splits[1], size)
            return {"sends": inputs, "expects": outputs} if len(inputs) == len(outputs) == size else {}
        own, others = (outputs, inputs) if self.name in ("reduce_scatter", "scatter", "recv") else (inputs, outputs)
        if self.name in ("all_gather", "reduce_scatter") and len(own) == 1 and len(set(others)) > 1:
            return {"splits": others}
        return {"shape": [[count] for count in own]}


def storages_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [torch._C._storage_address(tensor) for tensor in tensors if torch._C._has_storage(tensor)]


@functools.cache
def _tells_reduce_ops() -> bool:
    """In older releases of PyTorch, an operator's reduce op cannot be read from Python."""
    schemas = torch._C._jit_get_custom_class_schemas()
    return any(schema.name == "op" and "c10d.ReduceOp" in str(schema) for schema in schemas)


def _tensors(argument: Any) -> Sequence[torch.Tensor]:
    if type(argument) is not list:
        return (argument,) if isinstance(argument, torch.Tensor) else ()
    return [tensor for part in argument for tensor in part] if argument and type(argument[0]) is list else argument


def _pieces(shape: torch.Size, rows: Sequence[int], size: int) -> list[int]:
    return [count * math.prod(shape[1:]) for count in rows] if rows else [math.prod(shape) // size] * size


def find_operators() -> list[Operator]:
    return [
        Operator(schema)
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("c10d::") and "." not in name
        for schema in [torch._C._get_schema(name, "")]
        if any(argument.name == "process_group" for argument in schema.arguments)
    ]
