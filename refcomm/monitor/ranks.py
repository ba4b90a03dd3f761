"""One rank of a run, as its monitor sees it without asking: its heartbeat, its record, and the note kept there."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from refcomm.monitor.host import Process
from refcomm.monitor.observation import Subject
from refcomm.ranks import fold
from refcomm.records import layout, processes, usage
from refcomm.records.folder import record_path
from refcomm.records.lines import pack, pages_in
from refcomm.records.model import SILENT, Json, Record, RecordedCall
from refcomm.records.reader import UnreadableRecord, read_descriptor, read_file, telling_rows
from refcomm.records.writer import set_writable

# A watchdog beats 20 times a second.
FRESH = 0.5


class Rank:
    def __init__(self, process: Process, opening: Json) -> None:
        self.process = process
        self.identity: Json = opening["identity"]
        self.is_open = True
        # Whether it has asked for the review that comes before it closes.
        self.is_leaving = False
        # The inquiry that it has yet to answer, the last one that it has answered, and how.
        self.question: int | None = None
        self.answered = 0
        self.answer: Json | None = None
        # For how long its process has run without a heartbeat, and when the job is next looked at for that.
        self.mute_for = self.next_look = 0.0
        self._thread: int = opening["thread"]
        self._record: int | None = opening["files"].get("record")
        self._sections: layout.Sections = opening["sections"]
        self._samples_noted: object = None
        self._note: Json = {}
        self._processors = ""
        self._last_beat = 0
        self._waits_with_the_gil = False

    @property
    def is_there(self) -> bool:
        return self.is_open and self.process.end is None

    def silence(self) -> float:
        """The seconds since its last heartbeat."""
        beat = self._heartbeat()
        return (time.monotonic_ns() - beat) / 1e9 if beat else 0.0

    def check(self, elapsed: float) -> str | None:
        """Bring `mute_for` up to date, and return the process's state if it is mute."""
        self.note_usage()
        beat, silence = self._heartbeat(), self.silence()
        if beat != self._last_beat or silence < FRESH:
            self._last_beat, self.mute_for, self.next_look, self._waits_with_the_gil = beat, 0.0, 0.0, False
        state = None if silence < FRESH else self.process.state
        self.mute_for += min(elapsed, silence) * (state == processes.RUNNING)
        if self._waits_with_the_gil:
            self._beat_for_it()
        return state

    def read_whole(self) -> Record | None:
        try:
            return None if self._record is None else read_descriptor(self._record)
        except UnreadableRecord:
            return None

    def read(self, collectives: Iterable[Sequence[Any]] = ()) -> Record | None:
        """Its record, for a rank that has not answered."""
        if (record := self.read_whole()) is None:
            return None
        state = self.process.state
        _for_a_snapshot(record, collectives)
        record.state |= {"process": state, "mute_for": self.mute_for}
        if record.state.get("left"):
            return record
        is_mute = self.silence() > FRESH
        self._waits_with_the_gil = state == processes.RUNNING and is_mute and record.waits_with_the_gil
        if self._waits_with_the_gil:
            _as_its_only_thread(record, max(record.heartbeat, self._beat_for_it()))
            if not record.state.get("is_current"):
                record.state |= {"stack": [], "other_threads": []}
            record.state["diverted"] = []
        elif state == processes.RUNNING and (record.state.get("exiting") or not self.is_open):
            # Python is running its finalizers, and has stopped every thread but that one.
            now = time.monotonic_ns() - self.identity["epoch"]
            _as_its_only_thread(record, min(now, record.heartbeat + int(1e9 * self.mute_for)))
        elif is_mute and not (self.process.end and self.silence_at_death() < FRESH):
            record.presence = SILENT
        return record

    def _beat_for_it(self) -> int:
        """Put on record that it still waits, as its own heartbeat would. Time in which it was stopped is left out."""
        until: int = self._last_beat + int(1e9 * self.mute_for) - self.identity["epoch"]
        self.note(waiting_until=until)
        return until

    def silence_at_death(self) -> float:
        return float(self.process.end["time"] - self._heartbeat()) / 1e9 if self.process.end else 0.0

    def subject(self, record: Record, has_answered: bool) -> Subject:
        is_in_a_call = any(call.blocks_now and not record.is_diverted(call) for call in record.calls)
        return Subject(
            self.identity["pid"],
            self.process.files.get("stacks"),
            thread=None if record.state.get("exiting") else self._thread,
            wants_stack=not has_answered and self.is_open and self.silence() > FRESH,
            wants_children=not is_in_a_call and not record.has_exited,
        )

    def keep_observation(self, record: Record, subject: Subject) -> None:
        if subject.seen:
            record.state |= {"observed": subject.seen, **subject.stacks}
            moment = {"calls_made": record.calls_made, "heartbeat": self._heartbeat()}
            self.note(observed=subject.seen, stacks=subject.stacks, **moment)

    def note(self, **changes: Any) -> None:
        """Add to the monitor's section of the record. Its blocks are reserved, so a full disk does no harm."""
        self._note |= changes
        for bulky in ("", "calls_made", "verdicts"):
            if bulky == "calls_made":
                self._note = {key: value for key, value in self._note.items() if key not in ("observed", "stacks")}
            self._note.pop(bulky, None)
            if len(body := layout.encode(self._note)) <= layout.room_for_note(self._sections["monitor"]):
                break
        self._write(self._sections["monitor"], body)

    def note_usage(self) -> None:
        samples = self.process.usage.samples
        if samples[-1:] != self._samples_noted:
            self._samples_noted = samples[-1:]
            with contextlib.suppress(OSError):
                self._processors = fold(sorted(os.sched_getaffinity(self.identity["pid"])))
            note = {"processors": self._processors, "samples": usage.pack(samples, self.identity["epoch"])}
            self._write(self._sections["usage"], layout.encode(note))

    def _write(self, section: tuple[int, int], body: bytes) -> None:
        if self._record is not None and len(body) <= layout.room_for_note(section):
            # The next half, whichever monitor wrote the last.
            with contextlib.suppress(OSError):
                heads = (os.pread(self._record, 8, layout.note_offset(section, half)) for half in (0, 1))
                stamp = 1 + max(int.from_bytes(head, "little") for head in heads)
                os.pwrite(self._record, layout.frame(stamp, body), layout.note_offset(section, stamp))

    def note_death(self, death: Json, is_revised: bool) -> None:
        """What is on record stands, unless it `is_revised`."""
        self.note_usage()
        if is_revised or "death" not in self._note:
            self.note(death=death | {"time": death["time"] - self.identity["epoch"]})

    def release(self) -> None:
        if self._record is not None:
            if self.process.end:
                set_writable(self._record, True)
            os.close(self._record)
            self._record = None

    def _heartbeat(self) -> int:
        with contextlib.suppress(OSError):
            if self._record is not None:
                return int.from_bytes(os.pread(self._record, 8, 8 * layout.HEARTBEAT_WORD), "little")
        return 0


def read_from_afar(folder: Path, rank: int, now: float) -> Record | None:
    """The file of a rank whose monitor does not answer. `now` counts from the run's start."""
    try:
        record = _for_a_snapshot(read_file(record_path(folder, rank)), ())
    except UnreadableRecord:
        return None
    record.state["process"] = processes.process_state(record.identity)
    if now - record.heartbeat / 1e9 > FRESH and not record.state.get("left"):
        record.presence = SILENT
    return record


def _for_a_snapshot(record: Record, collectives: Iterable[Sequence[Any]]) -> Record:
    """Keep of the ring only what the rank itself would have sent."""
    wanted = [(record.groups[name].pg_id, seq) for name, seq in collectives if name in record.groups]
    assert record.decode is not None
    entries = record.entries
    calls = [*(record.decode(entries[row]) for row in telling_rows(entries, wanted)), *record.calls]
    record.calls = sorted({call.id: call for call in calls}.values(), key=lambda call: call.id)
    record.lines = {name: [pack(*page) for page in pages_in(record, name)] for name in {call.group for call in calls}}
    record.entries, record.decode = entries[:0], None
    # A file does not say which threads are alive now, so it never proves a cycle.
    record.state["threads"] = math.inf
    record.state.pop("verdicts", None)
    return record


def _as_its_only_thread(record: Record, heartbeat: int) -> None:
    """Add what a rank's watchdog would say, where no Python thread but the one that makes the calls can run."""
    others = processes.threads_since(record.identity["pid"], record.state.get("earlier_threads"))
    record.state["threads"], record.heartbeat = 1 + others, heartbeat
    record.state["expired"] = [call.id for call in record.calls if _is_overdue(record, call)]


def _is_overdue(record: Record, call: RecordedCall) -> bool:
    group = record.groups.get(call.group)
    return bool(group and call.blocks_now and record.age(call) >= (call.spec.timeout or group.timeout))
