"""A run as dumps that PyTorch's `torchfrtrace` can check.

It knows only NCCL's names, compares shapes exactly, lines ranks up by `record_id`, and takes a lone send or
receive for a collective that the other ranks have skipped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from refcomm import ops
from refcomm.records.flight_recorder import OTHER_ENTRIES, calls_of, to_dump
from refcomm.records.model import Json, Record, RecordedCall, Run

_PATTERNS = {op.name: op.pattern for op in vars(ops).values() if isinstance(op, ops.Op)}


def to_dumps(run: Run) -> Iterator[tuple[int, Json]]:
    """Each rank with its dump."""
    starts: dict[str, int] = {}
    for record in run.records.values():
        for name, group in record.groups.items():
            first = int(record.collective_rows(name)["collective_seq"].min(initial=group.collectives + 1))
            starts[name] = max(starts.get(name, 0), first)
    for rank, record in run.records.items():
        yield rank, _dump(record, starts)


def _dump(record: Record, starts: dict[str, int]) -> Json:
    """Only the collectives that no rank's ring has overwritten go under `entries`."""
    dump = to_dump(record)
    compared: list[Json] = []
    others = []
    for call, entry in zip(calls_of(record), dump["entries"], strict=True):
        entry |= {"call_id": call.id, "refcomm_op": call.op}
        if entry["is_p2p"]:
            others.append(entry)
            continue
        entry |= _as_nccl(call, entry, len(record.groups[call.group].ranks))
        if call.collective_seq >= starts[call.group]:
            compared.append(entry | {"record_id": len(compared)})
        else:
            others.append(entry)
    for name, group in record.groups.items():
        dump["pg_config"][name]["collectives"] = group.collectives
    return dump | {"entries": compared, OTHER_ENTRIES: others}


def _as_nccl(call: RecordedCall, entry: Json, size: int) -> Json:
    spec, pattern = call.spec, _PATTERNS.get(call.op, "barrier")
    inputs, outputs = (sum(map(math.prod, entry[side])) for side in ("input_sizes", "output_sizes"))
    # What the ranks have to agree on, where their own shapes may differ harmlessly. Objects have none.
    shapes = [shape or [1] for shape in spec.shape or [[0]]]
    share = shapes[0] if len(shapes) == 1 else [sum(map(math.prod, shapes))]
    ins, outs = shapes, shapes
    if pattern == "barrier":
        ins = outs = []
    elif pattern == "all_to_all":
        ins, outs = [[inputs]], [[outputs]]
    elif spec.splits is not None:
        # Uneven shares: only of an all_to_all does it ask no more than that the totals are equal.
        ins, outs = ([[inputs * size]], [[outputs]]) if pattern == "all_gather" else ([[inputs]], [[outputs * size]])
        pattern = "all_to_all"
    elif pattern in ("all_gather", "gather"):
        ins, outs = [share], [[size, *share]]
    elif pattern in ("reduce_scatter", "scatter"):
        ins, outs = [[size, *share]], [share]
    dtype = next(filter(None, (*entry["input_dtypes"], *entry["output_dtypes"])), "Byte")
    return {
        "profiling_name": f"nccl:{pattern}",
        "input_sizes": ins,
        "output_sizes": outs,
        "input_dtypes": [dtype] * len(ins),
        "output_dtypes": [dtype] * len(outs),
    }
