"""A run as Chrome-trace JSON: a process for each rank, a slice for each call, and a flow for each message."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence

import numpy as np

from refcomm.analysis import wording
from refcomm.analysis.finding import Finding
from refcomm.analysis.timing.lateness import Timing
from refcomm.analysis.timing.table import DONE, FAILED
from refcomm.analysis.timing.unfinished import find_awaited
from refcomm.ranks import name_ranks
from refcomm.records import layout
from refcomm.records.frames import place
from refcomm.records.model import Json, RecordedCall
from refcomm.records.totals import call_bytes

OPENING = '{"displayTimeUnit":"ms","traceEvents":['
# Nanoseconds. A slice has room for a flow's end and for a wait inside it, and no edge touches another.
_SHORTEST = 10
_SHORTEST_WAIT = 10_000
_encode = json.JSONEncoder(separators=(",", ":")).encode


def trace_text(timing: Timing, findings: list[Finding], notes: list[str]) -> Iterator[str]:
    """The file in pieces, one for each rank."""
    table, trace = timing.table, _Trace(timing)
    yield OPENING
    separator = "\n"
    for rank in table.rows_of:
        yield separator + ",\n".join(map(_encode, trace.events(rank)))
        separator = ",\n"
    about = {"findings": [wording.printable(f"[{item.kind}] {item.message}") for item in findings], "notes": notes}
    yield f'\n],"otherData":{_encode(about)}}}\n'


class _Trace:
    def __init__(self, timing: Timing) -> None:
        self._timing, self._table = timing, timing.table
        self._origin = float(self._table.created.min()) if len(self._table) else 0.0
        self._awaited = find_awaited(timing)
        meetings = timing.meetings
        self._linked = meetings.whole & (self._table.kind != layout.COLLECTIVE)
        # A flow cannot run backwards, whatever error is left in the clocks.
        sent = np.where(meetings.send >= 0, self._table.created[meetings.send] + _SHORTEST / 1e9, -np.inf)
        self._ended = np.maximum(self._table.ended, sent)
        # Perfetto takes a thread's id to be unique in the whole trace, and apart from the processes' ids.
        self._next_tid = self._table.run.world_size
        # By the identity of a spec and a site, which their reader keeps.
        self._shared: dict[tuple[int, int, str], Json] = {}

    def events(self, rank: int) -> Iterator[Json]:
        table, timing = self._table, self._timing
        rows, host = table.rows_of[rank], table.run.records[rank].identity.get("host")
        name = wording.printable(f"rank {rank} ({host})" if host else f"rank {rank}")
        yield {"ph": "M", "name": "process_name", "pid": rank, "tid": 0, "args": {"name": name}}
        yield {"ph": "M", "name": "process_sort_index", "pid": rank, "tid": 0, "args": {"sort_index": rank}}
        columns = (table.created, table.blocked, timing.ready, self._ended)
        times = np.rint((np.array([column[rows] for column in columns]) - self._origin) * 1e9).astype(np.int64)
        tracks = _Tracks(self._next_tid)
        self._shared.clear()
        for at in np.argsort(times[0], kind="stable").tolist():
            row, (start, blocked, ready, end) = rows.start + at, times[:, at].tolist()
            call, end = table.call(row), max(end, start + _SHORTEST)
            thread = str(call.site.get("thread_name") or "calls"), call.site.get("thread_id")
            is_async = blocked > start and at + 1 < times.shape[1] and int(times[0, at + 1]) < end - _SHORTEST
            where = {"pid": rank, "tid": tracks.place(thread, is_async, start, end)}
            category = "collective" if call.kind == layout.COLLECTIVE else "p2p"
            yield _slice(call.op, category, where, start, end) | {"args": self._details(row, call)}
            awaited: Sequence[int] = self._awaited.get(row, ())
            if awaited:
                ready = end
            elif timing.cause[row] >= 0:
                awaited = [int(table.rank[timing.cause[row]])]
            if awaited and ready - blocked > _SHORTEST_WAIT:
                yield _slice(f"waiting for {name_ranks(awaited)}", "wait", where, blocked + 3, min(ready, end - 3))
            if self._linked[row]:
                flow = {"name": "message", "cat": "p2p", "id": int(timing.meetings.number[row]) + 1, **where}
                if call.kind == layout.SEND:
                    yield flow | {"ph": "s", "ts": (start + 1) / 1e3}
                else:
                    yield flow | {"ph": "f", "bp": "e", "ts": (end - 1) / 1e3}
        self._next_tid += len(tracks.names)
        for tid, title in tracks.names.items():
            yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": tid, "args": {"name": title}}

    def _details(self, row: int, call: RecordedCall) -> Json:
        table = self._table
        key = id(call.spec), id(call.site), call.group
        if key not in self._shared:
            details: Json = {"call": wording.spec_text(call.spec, call.op), "at": place(call.site), "group": call.group}
            if call.spec.label is not None:
                details["label"] = call.spec.label
            details = {name: wording.printable(str(value)) for name, value in details.items()}
            if not math.isnan(
                size := call_bytes(vars(call.spec), call.kind, len(table.groups[table.group[row]].ranks))
            ):
                details["bytes"] = int(size)
            self._shared[key] = details
        details = dict(self._shared[key])
        if call.kind == layout.COLLECTIVE:
            details["collective_seq_id"] = call.collective_seq
        else:
            send = self._timing.meetings.send[row]
            peer, tag = (int(table.rank[send]), int(table.tag[send])) if send >= 0 else (call.peer, call.tag)
            details |= {"peer": peer if peer >= 0 else "any", "tag": tag if tag >= 0 else "any"}
        state = table.state[row]
        return details | {"state": "completed" if state == DONE else "failed" if state == FAILED else "unfinished"}


def _slice(name: str, category: str, where: Json, start: int, end: int) -> Json:
    return {"ph": "X", "name": name, "cat": category, **where, "ts": start / 1e3, "dur": (end - start) / 1e3}


class _Tracks:
    """Slices on one track must nest, so calls that overlap go on tracks of their own."""

    def __init__(self, first: int) -> None:
        self._first = first
        self.names: dict[int, str] = {}
        self._busy_until: dict[object, dict[int, int]] = {}

    def place(self, thread: tuple[str, object], is_async: bool, start: int, end: int) -> int:
        lanes = self._busy_until.setdefault((thread, is_async), {})
        tid = next((tid for tid, until in lanes.items() if until < start), None)
        if tid is None:
            tid = self._first + len(self.names)
            suffix = ", async" * is_async + f" ({len(lanes) + 1})" * bool(lanes)
            self.names[tid] = wording.printable(thread[0] + suffix)
        lanes[tid] = end
        return tid
