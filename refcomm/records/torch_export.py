"""A run as dumps that PyTorch's `torchfrtrace` can check.

It knows only NCCL's names, compares shapes exactly, lines ranks up by `record_id`, and takes a lone send or
receive for a collective that the other ranks have skipped.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from itertools import accumulate
from pathlib import Path

import numpy as np

from refcomm.ops import PATTERNS, ROOTED_SHARES
from refcomm.records import layout
from refcomm.records.flight_recorder import OTHER_ENTRIES, calls_of, to_dump
from refcomm.records.model import Json, Record, RecordedCall, Run
from refcomm.records.workers import map_batches

# Entries in all.
_WORTH_WORKERS = 50_000


def write_dumps(run: Run, folder: Path, progress: Callable[[int, int], None]) -> None:
    """Write `trace_<rank>` for each rank that has a record. Raises `OSError`."""
    folder.mkdir(parents=True, exist_ok=True)
    # A dump left over from a larger job would be read as part of this one.
    names = {f"trace_{rank}" for rank in run.records}
    if stale := sorted(path.name for path in folder.glob("trace_*") if path.name not in names):
        raise FileExistsError(f"{folder}: expected no dumps of another run in it, found {stale[0]}")
    starts, uneven = _starts(run), _uneven_at_root(run)

    def write(ranks: Sequence[int]) -> int:
        for rank in ranks:
            (folder / f"trace_{rank}").write_bytes(pickle.dumps(_dump(run.records[rank], starts, uneven), protocol=4))
        return len(ranks)

    large = sum(len(record.packed) for record in run.records.values()) >= _WORTH_WORKERS
    try:
        for done in accumulate(map_batches(write, list(run.records), large)):
            progress(done, len(names))
    except BrokenProcessPool:
        raise OSError(f"{folder}: a process that wrote the dumps was killed; is memory short?") from None


def _starts(run: Run) -> dict[str, int]:
    """For each group, the first collective that no rank's ring has overwritten."""
    starts: dict[str, int] = {}
    for record in run.records.values():
        for name, group in record.groups.items():
            seqs = record.packed["collective_seq"][record.is_collective(name)]
            starts[name] = max(starts.get(name, 0), int(seqs.min(initial=group.collectives + 1)))
    return starts


def _uneven_at_root(run: Run) -> set[tuple[str, int]]:
    """The gathers and scatters with uneven shares, by group and number. Only the root's record shows that."""
    found: set[tuple[str, int]] = set()
    for record in run.records.values():
        # Only a call with terms for its pairs can be one, and one entry for each spec is enough to tell.
        rows = np.flatnonzero((record.packed["kind"] == layout.COLLECTIVE) & (record.packed["pairing"] != 0))
        _, firsts, like = np.unique(record.packed["spec"][rows], return_index=True, return_inverse=True)
        is_uneven = [call.op in ROOTED_SHARES and bool(call.spec.splits) for call in record.calls_at(rows[firsts])]
        found |= {(call.group, call.collective_seq) for call in record.calls_at(rows[np.array(is_uneven, bool)[like]])}
    return found


def _dump(record: Record, starts: dict[str, int], uneven: set[tuple[str, int]]) -> Json:
    """Only the collectives that no rank's ring has overwritten go under `entries`."""
    calls = calls_of(record)
    dump = to_dump(record, calls)
    compared: list[Json] = []
    others = []
    # By the identity of a spec. Entries share these lists, which pickle then writes once.
    as_nccl: dict[tuple[int, str, bool], Json] = {}
    for call, entry in zip(calls, dump["entries"], strict=True):
        entry["call_id"], entry["refcomm_op"] = call.id, call.op
        if entry["is_p2p"]:
            others.append(entry)
            continue
        is_uneven = (call.group, call.collective_seq) in uneven
        if (key := (id(call.spec), call.group, is_uneven)) not in as_nccl:
            as_nccl[key] = _as_nccl(call, entry, len(record.groups[call.group].ranks), is_uneven)
        entry |= as_nccl[key]
        if call.collective_seq >= starts[call.group]:
            entry["record_id"] = len(compared)
            compared.append(entry)
        else:
            others.append(entry)
    for name, group in record.groups.items():
        dump["pg_config"][name]["collectives"] = group.collectives
    return dump | {"entries": compared, OTHER_ENTRIES: others}


def _as_nccl(call: RecordedCall, entry: Json, size: int, is_uneven_at_root: bool) -> Json:
    spec, pattern = call.spec, PATTERNS.get(call.op, "barrier")
    inputs, outputs = (sum(map(math.prod, entry[side])) for side in ("input_sizes", "output_sizes"))
    # What the ranks have to agree on, where their own shapes may differ harmlessly. Objects have none.
    shapes = [shape or [1] for shape in spec.shape or [[0]]]
    share = shapes[0] if len(shapes) == 1 else [sum(map(math.prod, shapes))]
    ins, outs = shapes, shapes
    if pattern == "barrier":
        ins = outs = []
    elif pattern == "all_to_all" or is_uneven_at_root:
        pattern, ins, outs = "all_to_all", [[inputs]], [[outputs]]
    elif spec.splits is not None:
        # Uneven shares: only of an all_to_all does it ask no more than that the totals are equal.
        ins, outs = ([[inputs * size]], [[outputs]]) if pattern == "all_gather" else ([[inputs]], [[outputs * size]])
        pattern = "all_to_all"
    elif pattern in ("all_gather", "gather"):
        ins, outs = [share], [[size, *share]]
    elif pattern in ("reduce_scatter", "scatter"):
        ins, outs = [[size, *share]], [share]
    elif pattern in ("scan", "exscan"):
        # NCCL has neither, and ranks must agree on them as on this.
        pattern = "all_reduce"
    dtype = next(filter(None, (*entry["input_dtypes"], *entry["output_dtypes"])), "Byte")
    return {
        "profiling_name": f"nccl:{pattern}",
        "input_sizes": ins,
        "output_sizes": outs,
        "input_dtypes": [dtype] * len(ins),
        "output_dtypes": [dtype] * len(outs),
    }
