"""The phrases that verdicts are made of."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from refcomm.ranks import name_ranks
from refcomm.records import layout
from refcomm.records.frames import file_and_line, is_thread_runner, place, site_of
from refcomm.records.model import Json, Record, RecordedCall
from refcomm.records.spec import Spec

_LINES_IN_A_LIST = 5
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
WHY_MISSED = {
    layout.ON_A_C_THREAD: "calls MPI from a thread that is not Python's",
    layout.BESIDE_A_THREAD: "calls MPI with the GIL held while the rank has other threads, which only --check tracks",
    layout.AFTER_AN_ERROR: "has called MPI, and refcomm has failed to record it",
    layout.BY_ADDRESS: "looks MPI's functions up by itself",
    layout.WITH_A_HANDLER: "has its own MPI error handler, which may jump out of any call",
}


def printable(text: str) -> str:
    """Escape what a terminal would obey or could not encode. Labels and exception texts are the user's."""
    escaped = _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return escaped.encode(errors="backslashreplace").decode()


def clip(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def plural(count: int, noun: str) -> str:
    """As in "1 call" or "2 calls"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"


def shapes_text(shapes: Iterable[Iterable[int]]) -> str:
    return clip(" ".join(str(list(shape)) for shape in shapes), 80)


def spec_text(spec: Spec, default_op: str = "a call") -> str:
    """A call's arguments, as in "all_reduce(float32[1024], SUM)"."""
    parts = []
    if spec.dtype and spec.dtype != "object":
        parts.append(spec.dtype + shapes_text(spec.inputs or spec.outputs))
    if spec.reduce_op:
        parts.append(spec.reduce_op)
    if spec.root is not None:
        parts.append(f"root={spec.root}")
    if spec.ranks is not None:
        parts.append(f"ranks=[{clip(spec.ranks, 80)}]")
    if spec.label is not None:
        parts.append(f"label={clip(spec.label, 80)!r}")
    return f"{spec.op or default_op}({', '.join(parts)})"


def call_name(call: RecordedCall) -> str:
    """Which call, as in "all_reduce #41" or "recv from rank 2 (tag 0)"."""
    if call.spec.unseen is not None or call.spec.awaits:
        return call.op
    if call.spec.lock:
        return f"{call.op} on {'every rank' if call.peer < 0 else f'rank {call.peer}'}"
    if call.kind == layout.COLLECTIVE:
        return f"{call.op} #{call.collective_seq}"
    peer = "any rank" if call.peer == layout.ANY_SOURCE else f"rank {call.peer}"
    tag = "any tag" if call.tag == layout.ANY_TAG else f"tag {call.tag}"
    return f"{call.op} {'to' if call.kind == layout.SEND else 'from'} {peer} ({tag})"


def group_text(name: str, desc: str, size: int) -> str:
    described = f"{clip(desc, 40)!r}, " if desc not in ("default_pg", "undefined") else ""
    return f"group {name} ({described}{plural(size, 'rank')})"


def site_text(site: Json) -> str:
    return f"on thread {clip(site['thread_name'], 40)!r}" if is_thread_runner(site) else f"at {place(site)}"


def raised_text(ending: Json) -> str:
    return f"raised {clip(ending['error'].splitlines()[0])} at {ending['where']}"


def end_of_program(record: Record) -> str | None:
    """How the rank's program has ended, if it has, though its process may go on."""
    if record.ending.get("how") == "raised":
        return raised_text(record.ending)
    return record.state.get("main_ended", {}).get("by") or None


def last_call_text(record: Record) -> str:
    if not record.calls:
        return "none of its calls is open" if record.calls_made else "it had made no call"
    call = record.calls[-1]
    # PyTorch does not say when it has waited for a call, so one that is still open may have completed.
    may_be_over = record.watches_pytorch and call.mode in (layout.POLLED, layout.UNWATCHED)
    may_be_over |= bool(call.spec.lock) and not call.blocks
    return f"{'inside' if call.is_open and not may_be_over else 'last call'} {call_name(call)} {site_text(call.site)}"


def program_frame(record: Record) -> Json | None:
    """Where the main thread was in the user's code, when it was last seen."""
    stack = record.state.get("stack")
    return site_of(stack) if stack else None


def frame_text(frame: Json) -> str:
    library = f" (in {frame['library']})" if "library" in frame else ""
    return f"{file_and_line(frame)} in {frame['name']}{library}"


def folded_lines(texts: Mapping[int, str], records: Mapping[int, Record] | None = None) -> list[str]:
    """One line for each distinct text, led by the ranks that share it. Given `records`, hosts are named."""
    sharing = defaultdict(list)
    for rank, text in texts.items():
        sharing[text].append(rank)
    lines = []
    for text, ranks in list(sharing.items())[:_LINES_IN_A_LIST]:
        known = [records[rank].identity for rank in ranks if rank in records] if records else []
        hosts = ", ".join(dict.fromkeys(str(identity.get("host")) for identity in known))
        pid = f", pid {known[0].get('pid')}" if len(ranks) == len(known) == 1 else ""
        lines.append(f"  {name_ranks(ranks)}{f' ({clip(hosts, 60)}{pid})' if hosts else ''}: {text}")
    rest = [rank for ranks in list(sharing.values())[_LINES_IN_A_LIST:] for rank in ranks]
    return lines + ([f"  {name_ranks(rest)}: not shown"] if rest else [])
