"""A record in the shape of PyTorch's flight-recorder dumps."""

from __future__ import annotations

from refcomm.records import layout
from refcomm.records.model import GroupRecord, Json, Record, RecordedCall

VERSION = "2.10"
# In an export, the key of the calls that PyTorch's analyzer would misread.
OTHER_ENTRIES = "other_entries"

TORCH_DTYPES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "uint16": "UInt16",
    "uint32": "UInt32",
    "uint64": "UInt64",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}


def calls_of(record: Record) -> list[RecordedCall]:
    """The calls that a dump has entries for."""
    calls = [record.decode(row) for row in record.entries] if record.decode else record.calls
    return [call for call in calls if call.group in record.groups]


def to_dump(record: Record, calls: list[RecordedCall] | None = None) -> Json:
    """`calls` saves decoding them again, for a caller that has them."""
    calls = calls_of(record) if calls is None else calls
    by_group: dict[str, list[RecordedCall]] = {name: [] for name in record.groups}
    for call in calls:
        by_group[call.group].append(call)
    return {
        "version": VERSION,
        "pg_config": {
            name: {"name": name, "desc": group.desc, "ranks": str(list(group.ranks))}
            for name, group in record.groups.items()
        },
        "pg_status": {str(group.pg_id): group_status(group, by_group[name]) for name, group in record.groups.items()},
        "entries": [_entry(record, call) for call in calls],
    }


def group_status(group: GroupRecord, calls: list[RecordedCall]) -> dict[str, int]:
    """The last collective that was entered, started and completed; -1 for none."""
    collectives = [call for call in calls if call.kind == layout.COLLECTIVE]
    # Open calls are never overwritten, so all that came before the oldest one on record have ended.
    earlier = min((call.collective_seq for call in collectives), default=group.collectives + 1) - 1
    last = {
        "enqueued": group.collectives,
        "started": max([earlier, *(call.collective_seq for call in collectives if call.started is not None)]),
        "completed": max([earlier, *(call.collective_seq for call in collectives if call.state == "completed")]),
    }
    return {f"last_{stage}_collective": seq if seq > 0 else -1 for stage, seq in last.items()}


def _entry(record: Record, call: RecordedCall) -> Json:
    group, spec, site = record.groups[call.group], call.spec, call.site
    start = record.identity["start_time"]
    dtype = TORCH_DTYPES.get(spec.dtype or "", spec.dtype)
    inputs, outputs = ([list(shape) for shape in side] for side in (spec.inputs, spec.outputs))
    is_p2p = call.kind != layout.COLLECTIVE
    # As in PyTorch, a call that failed is retired without being completed.
    state = "completed" if call.state == "completed" else "scheduled" if call.started is None else "started"
    return {
        "record_id": call.id,
        "pg_id": group.pg_id,
        "process_group": (group.name, group.desc),
        "collective_seq_id": call.collective_seq,
        "p2p_seq_id": call.p2p_seq,
        "op_id": call.op_id,
        "profiling_name": f"{spec.backend or 'mpi'}:{call.op}",
        "input_sizes": inputs,
        "output_sizes": outputs,
        "input_dtypes": [dtype] * len(inputs),
        "output_dtypes": [dtype] * len(outputs),
        "state": state,
        "time_created_ns": start + call.created,
        "time_discovered_started_ns": None if call.started is None else start + call.started,
        "time_discovered_completed_ns": start + (call.ended or 0) if state == "completed" else None,
        "retired": not call.is_open,
        "is_p2p": is_p2p,
        "timeout_ms": round(1000 * (spec.timeout or group.timeout)),
        "thread_id": str(site.get("thread_id", "")),
        "thread_name": site.get("thread_name", ""),
        "frames": [{key: site[key] for key in ("name", "filename", "line")}] if site else [],
        "root": spec.root,
        "reduce_op": spec.reduce_op,
        "peer": call.peer if is_p2p and call.peer != layout.ANY_SOURCE else None,
        "tag": call.tag if is_p2p else None,
        "label": spec.label,
        "device": spec.device,
        "transport": spec.transport or ("shared_memory" if spec.rides else spec.backend or "mpi"),
    }
