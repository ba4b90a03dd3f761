"""Decodes a record from a file or from a rank's own mapping, trusting none of its bytes."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refcomm.ranks import MAX_WORLD_SIZE, unfold
from refcomm.records import frames, layout
from refcomm.records.model import GroupRecord, Json, Record, RecordedCall
from refcomm.records.spec import Spec

Source = Callable[[int, int], bytes]

_RECENT_CALLS = 4
_CHANNELS_RECALLED = 16
_MAX_SECTION_BYTES = 1 << 30
_MAX_TAIL_BYTES = 65_536
# Most frames are shorter, and so take one read.
_SHORT_FRAME = 512
# What every text of a kind has, with its type.
_SPEC_FIELDS: Json = {"op": str}
_SITE_FIELDS: Json = {"filename": str, "line": int, "name": str, "thread_name": str}
_DAMAGED_TEXT = "the lines or arguments of some calls are damaged"


class UnreadableRecord(Exception):
    """The bytes are not a record that this version can read."""


def read_file(path: Path) -> Record:
    """Read a record. The texts of old entries are fetched when asked for, which keeps large runs small."""
    try:
        with path.open("rb", buffering=0) as file:
            if hasattr(os, "posix_fadvise"):
                # Most of a record is empty, and reading ahead would fetch that too.
                with contextlib.suppress(OSError):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            return read_descriptor(file.fileno(), partial(_fetch_from, str(path)))
    except OSError as error:
        raise UnreadableRecord(error.strerror or str(error)) from error


def _fetch_from(path: str, offset: int, size: int) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def read_descriptor(descriptor: int, fetch_later: Source | None = None) -> Record:
    try:
        reader = Reader(lambda offset, size: os.pread(descriptor, size, offset))
        record = reader.record()
    except OSError as error:
        raise UnreadableRecord(error.strerror or str(error)) from error
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise UnreadableRecord(f"malformed contents: {error!r}") from error
    reader.fetch = fetch_later or reader.fetch
    return record


def telling_rows(ring: NDArray[np.void], collectives: Iterable[tuple[int, int]]) -> list[int]:
    """Where the ended calls are that a live verdict may need: the latest channels' last messages, and `collectives`.

    Each of those is a group's `pg_id` and a number.
    """
    is_collective = ring["kind"] == layout.COLLECTIVE
    messages = np.flatnonzero(~is_collective)
    messages = messages[np.argsort(-ring["serial"][messages])[:1024]]
    last: dict[object, int] = {}
    for row, channel in zip(messages.tolist(), ring[messages][["kind", "pg_id", "peer", "tag"]].tolist(), strict=True):
        last.setdefault(channel, row)
    rows = list(last.values())[:_CHANNELS_RECALLED]
    for pg_id, seq in collectives:
        rows += np.flatnonzero(is_collective & (ring["pg_id"] == pg_id) & (ring["collective_seq"] == seq)).tolist()
    return rows


class Reader:
    def __init__(self, fetch: Source) -> None:
        self.fetch = fetch
        header = fetch(0, layout.IDENTITY_AT)
        if not header.startswith(layout.MAGIC):
            raise UnreadableRecord("not a refcomm record" if header else "the file is empty")
        if len(header) < layout.IDENTITY_AT:
            raise UnreadableRecord("the header is cut short")
        _, major, minor = layout.PREAMBLE.unpack_from(header)
        if major != layout.VERSION[0]:
            raise UnreadableRecord(
                f"format version {major}.{minor}, and this refcomm reads {layout.VERSION[0]}.x; upgrade refcomm"
            )
        if not (body := self._frame(layout.IDENTITY_AT, layout.HEADER_BYTES)[1]):
            raise UnreadableRecord("the header is damaged or cut short")
        identity = json.loads(body)
        self._sections: layout.Sections = identity.pop("sections")
        self._identity: Json = identity
        self._epoch = int(identity["epoch"])
        if not 0 <= identity["rank"] < identity["world_size"] <= MAX_WORLD_SIZE or not all(
            offset >= 0 and 0 < size <= _MAX_SECTION_BYTES for offset, size in self._sections.values()
        ):
            raise UnreadableRecord("the header's sizes are out of range")
        self._names: dict[int, str] = {}
        self._sites: dict[int, Json] = {}
        self._specs: dict[int, Spec] = {}
        # The record's own list. Old entries are decoded only when asked for, so it can grow later.
        self._damage: list[str] = []

    def record(self, entries: bytes | None = None, picked: bool = False) -> Record:
        """`entries` stands in for the ring. If they are `picked`, they are the few that matter, and all are decoded."""
        words = np.frombuffer(self.fetch(0, layout.IDENTITY_AT), "<i8").tolist()
        record = Record(self._identity, self._note("state") or {}, damage=self._damage, decode=self.decode)
        record.heartbeat = max(0, words[layout.HEARTBEAT_WORD] - self._epoch)
        record.missed = words[layout.MISSED_WORD]
        self._read_groups(record)
        self._read_counters(record, words[layout.COUNTERS_USED_WORD])
        self._read_entries(record, entries, picked)
        record.lines = dict(self._note("lines") or {})
        record.totals, record.usage = self._note_text("totals"), dict(self._note("usage") or {})
        if "totals" in self._sections and not self.fetch(sum(self._sections["usage"]) - 1, 1) and not record.partial:
            record.damage.append("its totals and samples are cut short")
        self._read_monitors_note(record, words[layout.HEARTBEAT_WORD])
        self._read_tail(record)
        return record

    def decode(self, row: np.void) -> RecordedCall:
        (serial, created, started, ended, waited, collective_seq, p2p_seq, op_id, pairing, _, spec, site, peer,
         tag, pg_id, kind, mode, failed, wildcard, _) = row.item()  # fmt: skip
        state = ("failed" if failed else "completed") if ended else ("started" if started else "scheduled")
        return RecordedCall(
            id=serial - 1,
            group=self._names.get(pg_id, f"?{pg_id}"),
            kind=kind,
            mode=mode,
            state=state,
            collective_seq=collective_seq,
            p2p_seq=p2p_seq,
            op_id=op_id,
            peer=peer,
            tag=tag,
            pairing=0 if kind == layout.COLLECTIVE else pairing,
            wildcard=bool(wildcard),
            created=created - self._epoch,
            started=started - self._epoch if started else None,
            ended=ended - self._epoch if ended else None,
            waited=(waited or created) - self._epoch,
            spec=self._spec(spec),
            site=self._site(site),
        )

    def _frame(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Its stamp and its body, which is empty if it is torn."""
        data = self.fetch(offset, _SHORT_FRAME)
        if len(data) < layout.FRAME.size:
            return -1, b""
        stamp, length, checksum = layout.FRAME.unpack_from(data)
        if length > limit:
            return stamp, b""
        if len(body := data[layout.FRAME.size : layout.FRAME.size + length]) < length:
            body = self.fetch(offset + layout.FRAME.size, length)
        return stamp, body if len(body) == length and zlib.crc32(body) == checksum else b""

    def _note(self, section: str) -> Any:
        return json.loads(text) if (text := self._note_text(section)) else None

    def _note_text(self, section: str) -> bytes:
        """Empty if none has been written, or the record is older than that section."""
        offset, size = self._sections.get(section, (0, 0))
        copies = [self._frame(start, size // 2) for start in (offset, offset + size // 2) if size]
        return max((copy for copy in copies if copy[1]), default=(0, b""))[1]

    def _text(self, position: int) -> bytes:
        """Empty if it is damaged, or if the ring of texts has moved on, which is no damage."""
        offset, size = self._sections["texts"]
        stamp, body = self._frame(offset + position % size, size)
        if stamp == position and body:
            return body
        if stamp == position or self._frame(offset, 0)[0] < size:
            self._note_damaged_text()
        return b""

    def _note_damaged_text(self) -> None:
        if _DAMAGED_TEXT not in self._damage:
            self._damage.append(_DAMAGED_TEXT)

    def _site(self, position: int) -> Json:
        if position not in self._sites:
            text = self._text(position)
            self._sites[position] = site = _fields_in(text, _SITE_FIELDS)
            if text and not site:
                self._note_damaged_text()
        return self._sites[position]

    def _spec(self, position: int) -> Spec:
        if position not in self._specs:
            text = self._text(position)
            self._specs[position] = spec = (_shared_spec if len(text) < _SHORT_FRAME else _spec_in)(text)
            if text and not vars(spec):
                self._note_damaged_text()
        return self._specs[position]

    def _read_groups(self, record: Record) -> None:
        table = self._note("groups")
        if table is None or table["incomplete"]:
            _lacks(record, "its groups or counters are incomplete")
        for item in table["groups"] if table else ():
            ranks = unfold(item["ranks"])
            group = GroupRecord(item["name"], item["desc"], item["pg_id"], ranks, item["timeout"], item["closed"])
            record.groups[group.name] = group
            self._names[group.pg_id] = group.name

    def _read_counters(self, record: Record, used: int) -> None:
        offset, size = self._sections["counters"]
        width = 8 * layout.COUNTER_WORDS
        data = self.fetch(offset, min(max(used, 0) * width, size))
        if len(data) != used * width:
            _lacks(record, "its counters are cut short")
        rows = np.frombuffer(data, "<i8", len(data) // width * layout.COUNTER_WORDS)
        for pg_id, peer, tag, sent, received in rows.reshape(-1, layout.COUNTER_WORDS).tolist():
            name = self._names.get(pg_id)
            if name is not None and peer == layout.COLLECTIVES:
                record.groups[name].collectives = sent
            elif name is not None and 0 <= peer < self._identity["world_size"]:
                record.channels.setdefault((name, peer), {})[tag] = (sent, received)

    def _read_entries(self, record: Record, data: bytes | None, picked: bool) -> None:
        if data is None:
            offset, size = self._sections["entries"]
            data = self.fetch(offset, size)
            if len(data) < size:
                _lacks(record, "its calls are cut short")
        rows = np.frombuffer(data, layout.ENTRY, len(data) // layout.ENTRY.itemsize)
        serial, seal, peer = (rows[field].copy() for field in ("serial", "seal", "peer"))
        whole = (serial == seal) & (serial > 0) & (rows["kind"] <= layout.RECV)
        whole &= (peer >= layout.ANY_SOURCE) & (peer < self._identity["world_size"])
        torn = np.count_nonzero(~whole & ((serial | seal) != 0))
        if torn:
            record.damage.append(f"{torn} half-written {'entry was' if torn == 1 else 'entries were'} left out")
        kept = np.flatnonzero(whole)
        record.entries = entries = rows.take(kept[np.argsort(serial[kept], kind="stable")])
        if not len(entries):
            return
        record.calls_made = int(entries["serial"][-1])
        wanted = (entries["ended"] == 0) | picked
        wanted[-_RECENT_CALLS:] = True
        record.calls = [self.decode(entries[index]) for index in np.flatnonzero(wanted)]
        record.heartbeat = max(record.heartbeat, record.calls[-1].ended or record.calls[-1].created)

    def _read_monitors_note(self, record: Record, heartbeat: int) -> None:
        note = self._note("monitor") or {}
        state = record.state
        record.heartbeat = max(record.heartbeat, note.get("waiting_until", 0))
        # What it saw holds for as long as the rank has not moved on.
        if note.get("calls_made") == record.calls_made:
            state["observed"] = note["observed"]
            if note["heartbeat"] == heartbeat:
                state |= note["stacks"]
        if "verdicts" in note:
            state["verdicts"] = [*state.get("verdicts", ()), *note["verdicts"]]
        if "ended" in note:
            state.setdefault("ending", {"how": "aborted"})
        state |= {key: note[key] for key in ("death", "ended") if key in note}

    def _read_tail(self, record: Record) -> None:
        """Take in what faulthandler appended when the rank crashed or got SIGTERM."""
        tail = self.fetch(max(map(sum, self._sections.values())), _MAX_TAIL_BYTES).decode(errors="replace")
        crash = re.search(r"Fatal Python error: (.*)", tail)
        if record.ending or not (crash or "most recent call first" in tail):
            return
        record.state["ending"] = {"how": "crashed", "error": crash[1]} if crash else {"how": "terminated"}
        if stack := next(iter(frames.from_dump(tail[crash.start() if crash else 0 :])), None):
            record.state["stack"] = stack


def _fields_in(text: bytes, required: Json) -> Json:
    """Empty unless it has the `required` fields. A damaged entry can point at a whole text of the wrong kind."""
    try:
        fields = json.loads(text)
        return dict(fields) if all(isinstance(fields[name], kind) for name, kind in required.items()) else {}
    except (KeyError, RecursionError, TypeError, ValueError):
        return {}


def _spec_in(text: bytes) -> Spec:
    return Spec(**_fields_in(text, _SPEC_FIELDS))


# Ranks make the same calls, so each is parsed and kept once.
_shared_spec = lru_cache(maxsize=4096)(_spec_in)


def _lacks(record: Record, what: str) -> None:
    record.damage.append(what)
    record.partial = True
