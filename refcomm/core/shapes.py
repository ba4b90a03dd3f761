"""Checks a collective's arrays against each other, and works out each rank's share."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from refcomm.analysis.shares import are_alike, squeezed
from refcomm.buffers.blocks import Form, Space
from refcomm.buffers.dtypes import DType
from refcomm.ops import Op
from refcomm.records.model import Json

Shape = tuple[int, ...]
Shapes = Sequence[Shape]
Splits = tuple[tuple[int, ...] | None, tuple[int, ...] | None]
# The fields of the spec that ranks must agree on, each rank's share, and what an all_to_all expects of each.
Shares = tuple[Json, Sequence[int], Sequence[int]]


class Place(NamedTuple):
    """This rank in its group."""

    rank: int
    size: int
    checks: bool


def parse_splits(sizes: Any, name: str) -> tuple[int, ...] | None:
    try:
        return None if sizes is None else tuple(map(operator.index, sizes)) or None
    except TypeError:
        raise TypeError(f"{name}: expected a list of whole numbers, got {sizes!r}") from None


def read_forms(op: Op, reads: Any, writes: Any, is_root: bool) -> tuple[DType, Space, bool, Shapes, Shapes]:
    """The dtype and device that all arrays have, whether each side is one dense array, and the two sides' shapes."""
    if op.in_place and not op.reads_list:
        dtype, shape, space, is_dense = reads
        return dtype, space, is_dense, (shape,), (shape,)
    inputs: Sequence[Form] = reads if op.reads_list else (reads,)
    outputs: Sequence[Form] = inputs if op.in_place else writes if op.writes_list else (writes,)
    if op.listed and op.root:
        name, count = (op.reads, len(inputs)) if op.reads_list else (op.writes, len(outputs))
        if is_root and not count:
            raise ValueError(f"{name}: expected one array for each rank on the root, got none")
        if count and not is_root:
            raise ValueError(f"{name}: expected None on a rank that is not the root, got {count} arrays")
    if not inputs and not outputs:
        raise ValueError(f"{op.reads}: expected at least one array, got none")
    first = (inputs or outputs)[0]
    for name, forms in ((op.reads, inputs), (op.writes, outputs)):
        for form in forms:
            if form[0].name == first[0].name and form[2] is first[2]:
                continue
            where = f"{name}[{forms.index(form)}]" if len(forms) > 1 else name
            if form[0].name != first[0].name:
                raise ValueError(
                    f"{where}: expected dtype {first[0].name}, as the call's other arrays have, got {form[0].name}"
                )
            raise ValueError(
                f"{where}: expected an array on {first[2].name}, like the others, got one on {form[2].name}"
            )
    is_flat = all(len(side) <= 1 and all(form[3] for form in side) for side in (inputs, outputs))
    return first[0], first[2], is_flat, [form[1] for form in inputs], [form[1] for form in outputs]


def find_shares(op: Op, inputs: Shapes, outputs: Shapes, splits: Splits | None, place: Place) -> Shares:
    # Split sizes count rows, so they need the real shapes.
    if op.by_count and not (splits and any(splits)):
        inputs, outputs = ([(math.prod(shape),) for shape in side] for side in (inputs, outputs))
    return (_in_place if op.in_place else _LAYOUTS[op.pattern])(op, inputs, outputs, splits, place)


def stacked(op: Op, *sides: Shapes) -> list[Shapes]:
    """As PyTorch records the lists of a listed operation: equal shares as one stacked shape."""
    stacks = op.pattern != "all_to_all"
    return [[(len(side), *side[0])] if stacks and len(side) > 1 and len(set(side)) == 1 else side for side in sides]


def _in_place(op: Op, inputs: Shapes, outputs: Shapes, splits: Splits | None, place: Place) -> Shares:
    return {"shape": (*map(squeezed, inputs),)}, (sum(map(math.prod, inputs)),), ()


def _gathering(op: Op, inputs: Shapes, outputs: Shapes, splits: Splits | None, place: Place) -> Shares:
    return _shared_out(op, inputs, op.reads, outputs, op.writes, place)


def _scattering(op: Op, inputs: Shapes, outputs: Shapes, splits: Splits | None, place: Place) -> Shares:
    return _shared_out(op, outputs, op.writes, inputs, op.reads, place)


def _shared_out(op: Op, own: Shapes, own_name: str, whole: Shapes, whole_name: str, place: Place) -> Shares:
    """`own` is this rank's share, and `whole` holds every rank's. Off the root of a rooted call, it is empty."""
    size, count = place.size, sum(map(math.prod, own))
    if op.reads_list and op.writes_list:
        for index, shape in enumerate(whole):
            rank, item = divmod(index, len(own))
            _expect_alike(shape, f"{whole_name}[{rank}][{item}]", own[item], f"{own_name}[{item}]")
    elif not op.listed:
        if math.prod(whole[0]) != size * count:
            raise ValueError(
                f"{whole_name}: expected {size * count} elements ({size} ranks x {count} in {own_name}), "
                f"got {math.prod(whole[0])} in shape {list(whole[0])}"
            )
    elif whole or not op.root:
        _expect_one_each(whole, whole_name, size)
        _expect_alike(whole[place.rank], f"{whole_name}[{place.rank}]", own[0], own_name)
        if len(set(map(squeezed, whole))) > 1:
            counts = (*map(math.prod, whole),)
            return {"splits": counts}, counts, ()
    return {"shape": (*map(squeezed, own),)}, [count] * size, ()


def _exchanging(op: Op, inputs: Shapes, outputs: Shapes, splits: Splits | None, place: Place) -> Shares:
    rank, size, checks = place
    if splits is None:
        _expect_one_each(inputs, op.reads, size)
        _expect_one_each(outputs, op.writes, size)
        sends, expects = [*map(math.prod, inputs)], [*map(math.prod, outputs)]
    else:
        sends = _split_rows(inputs[0], "input", splits[0], size)
        expects = _split_rows(outputs[0], "output", splits[1], size)
    even = splits == (None, None)
    # With splits and the check on, every rank hears of this rank's disagreement with itself.
    if sends[rank] != expects[rank] and (even or not checks):
        raise ValueError(
            f"{op.writes}: expected room for the {sends[rank]} elements that this rank sends itself, "
            f"got {expects[rank]}"
        )
    return {"shape": (squeezed(inputs[0]),)} if even else {"sends": sends, "expects": expects}, sends, expects


_LAYOUTS: dict[str, Callable[[Op, Shapes, Shapes, Splits | None, Place], Shares]] = {
    **dict.fromkeys(("all_gather", "gather"), _gathering),
    **dict.fromkeys(("scatter", "reduce_scatter"), _scattering),
    "all_to_all": _exchanging,
}


def _split_rows(shape: Shape, name: str, sizes: tuple[int, ...] | None, size: int) -> list[int]:
    rows, row = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    if sizes is None:
        if rows % size:
            raise ValueError(f"{name}: expected a first axis that divides among {size} ranks, got shape {list(shape)}")
        return [rows // size * row] * size
    if len(sizes) != size or min(sizes) < 0 or sum(sizes) != rows:
        raise ValueError(
            f"{name}_split_sizes: expected {size} sizes, none negative, that add up to the {rows} rows of {name}, "
            f"got {list(sizes)}"
        )
    return [count * row for count in sizes]


def _expect_one_each(shapes: Shapes, name: str, size: int) -> None:
    if len(shapes) != size:
        raise ValueError(f"{name}: expected {size} arrays, one for each rank of the group, got {len(shapes)}")


def _expect_alike(shape: Shape, name: str, model: Shape, model_name: str) -> None:
    if not are_alike(shape, model):
        raise ValueError(f"{name}: expected shape {list(model)}, as {model_name} has, got {list(shape)}")
