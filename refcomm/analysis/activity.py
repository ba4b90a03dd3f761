"""What ranks are doing, or what became of them. Ranks that are alike share their lines."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby

from refcomm.analysis import wording
from refcomm.analysis.memory import growth_before_death
from refcomm.ranks import name_ranks
from refcomm.records import frames, processes
from refcomm.records.frames import Frame, file_and_line
from refcomm.records.model import ALIVE, KILLED, Json, Record, Run

_STACKS_SHOWN = 3
_LINES_IN_A_STACK = 8
_ACTIVITIES = {"computing": "computing", "sleeping": "sleeping", "disk": "waiting for a disk", "stopped": "stopped"}


def rank_state(run: Run, rank: int) -> str:
    """What a rank that is not waiting is doing, or what became of it."""
    record = run.records.get(rank)
    if record is None:
        return "does not answer, and its record is out of reach" if rank in run.silent else "left no record"
    ending, last, at = record.ending, wording.last_call_text(record), _at(record)
    if ending.get("how") == "crashed":
        first = "; it died first" * bool(record.death.get("first"))
        return f"crashed ({ending['error']}){f' at {at}' if at else ''}{first}; {last}"
    if record.presence == KILLED and not record.has_aborted:
        return f"{death_text(record.death)}; {last}"
    if ending.get("how") == "raised":
        return f"{wording.raised_text(ending)}; {last}"
    if record.presence != ALIVE:
        return f"{_why_mute(run, record)}; {last}"
    if record.has_exited:
        return f"{ending.get('by', 'exited')}; {last}"
    if record.partial:
        return "its record is incomplete"
    if ended := record.state.get("main_ended"):
        frame = wording.program_frame(record)
        held = "waits for its other threads" if not frame or frames.is_thread_runner(frame) else f"goes on at {at}"
        return f"{ended['by']}, but its process {held}; {last}"
    if not run.over:
        return f"alive; now at {at}" if at else f"alive; {last}"
    fates = {"terminated": "alive until SIGTERM", "aborted": "alive until refcomm ended the job"}
    if record.death.get("signal") == signal.SIGTERM:
        ending = ending or {"how": "terminated"}
    fate = fates.get(ending.get("how", ""), "killed, alone or with the whole job")
    return f"{fate}; last seen at {at}; {last}" if at else f"{fate}; {last}"


def death_text(death: Json) -> str:
    first = ", before any other rank" * bool(death.get("first"))
    if "status" in death:
        return f"exited with status {death['status']} without finishing{first}"
    names = {int(number): number.name for number in signal.Signals}
    by = f" by {names.get(death['signal'], 'signal ' + str(death['signal']))}" if "signal" in death else ""
    return f"was killed{by}{first}" + (
        ", and its cgroup shows an out-of-memory kill" * bool(death.get("out_of_memory"))
    )


def _why_mute(run: Run, record: Record) -> str:
    activity = record.state.get("observed", {}).get("activity")
    has_finished = "has finished, and " * record.has_exited
    if activity == "stopped" or (not run.over and processes.process_state(record.identity) == processes.STOPPED):
        return f"{has_finished}is stopped"
    if activity is None:
        return "unresponsive (stopped, cut off, or holding the GIL in native code)"
    at = _at(record) if record.state.get("is_current") else None
    return f"{has_finished}unresponsive, holding the GIL in native code" + (f" at {at}" if at else "")


def _at(record: Record) -> str | None:
    frame = wording.program_frame(record)
    return wording.frame_text(frame) if frame else None


def _has_current_stack(record: Record) -> bool:
    return bool(record.presence == ALIVE or record.state.get("is_current") or record.ending.get("how") == "crashed")


def rank_place(record: Record) -> str:
    """The line to look at, for a rank that is not waiting."""
    frame = wording.program_frame(record)
    if where := record.ending.get("where") or record.state.get("main_ended", {}).get("where"):
        return str(where)
    if frame and _has_current_stack(record) and not record.has_exited:
        return file_and_line(frame)
    return file_and_line(record.calls[-1].site if record.calls else None)


def detail_lines(run: Run, culprits: Iterable[int], waiting: Iterable[int] = ()) -> list[str]:
    """What the culprits are doing and why, and how the ranks that are `waiting` came to their calls."""
    guilty, others = (
        {rank: run.records[rank] for rank in ranks if rank in run.records} for ranks in (culprits, waiting)
    )
    lines = _activity_lines(guilty) + _growth_lines(guilty) + exception_lines(guilty | others)
    stacks: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for rank, record in (guilty | others).items():
        for whose, stack in _stacks(record, rank in guilty):
            ranks = stacks[whose, tuple(stack_lines(stack))]
            ranks += [rank] * (rank not in ranks[-1:])
    for (whose, stack_text), ranks in list(stacks.items())[:_STACKS_SHOWN]:
        lines += [f"  stack of {whose}{name_ranks(ranks)}, innermost first:", *stack_text]
    rest = {rank for ranks in list(stacks.values())[_STACKS_SHOWN:] for rank in ranks}
    return lines + [f"  more stacks, of {name_ranks(rest)}, are not shown"] * bool(rest)


def exception_lines(records: Mapping[int, Record]) -> list[str]:
    handled = {rank: record.state.get("exception") for rank, record in records.items() if not record.has_exited}
    return wording.folded_lines({rank: f"is handling {text}" for rank, text in handled.items() if text})


def _activity_lines(records: Mapping[int, Record]) -> list[str]:
    alike: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, record in records.items():
        if (seen := record.state.get("observed")) and (record.presence != ALIVE or not record.has_exited):
            children = seen.get("children", ())
            beside = ", beside its child " + wording.clip(children[0]["command"], 60) if len(children) == 1 else ""
            beside = f", beside {len(children)} child processes" if len(children) > 1 else beside
            alike[_ACTIVITIES[seen["activity"]] + beside][rank] = round(seen["memory"] / 1e6)
    lines = []
    for activity, memory in list(alike.items())[: len(_ACTIVITIES)]:
        least, most = min(memory.values()), max(memory.values())
        lines.append(f"  {name_ranks(memory)}: {activity}; {f'{least} to ' * (least < most)}{most} MB of memory")
    return lines


def _growth_lines(records: Mapping[int, Record]) -> list[str]:
    """For ranks that have died, which running out of memory may explain."""
    dead = {rank: growth_before_death(record) for rank, record in records.items() if record.presence == KILLED}
    return wording.folded_lines({rank: f"its {growth.text}" for rank, growth in dead.items() if growth})


def _stacks(record: Record, is_culprit: bool) -> Iterable[tuple[str, list[Frame]]]:
    """Those that say more than the rank's own line does."""
    state = record.state
    if not _has_current_stack(record) or (record.has_exited and record.presence == ALIVE):
        return
    stack = state.get("stack") or []
    own = sum(not frames.library_file(frame["filename"]) for frame in stack)
    if own > 1 or (is_culprit and len(stack) > 1):
        yield "", stack
    if not is_culprit:
        return
    for child in state.get("observed", {}).get("children", ()):
        if frames.has_users_code(child.get("stack", [])):
            yield "a child process of ", child["stack"]
    for thread in state.get("other_threads", ()):
        if frames.has_users_code(thread) or state.get("main_ended"):
            yield "another thread of ", thread


def stack_lines(stack: list[Frame]) -> list[str]:
    """The user's frames, with one line for each run of libraries' frames between them."""
    program = stack[frames.program_depth(stack)]["filename"] if stack else ""
    launched = "" if frames.is_standard(program) else frames.package(program)
    lines = []
    for is_users, run in groupby(stack, lambda frame: frames.package(frame["filename"]) in ("", launched)):
        first, *more = run
        if is_users:
            lines += [f"    {frame['filename']}:{frame['line']} in {frame['name']}" for frame in (first, *more)]
            continue
        packages = ", ".join(list(dict.fromkeys(frames.package(frame["filename"]) for frame in more))[:4])
        rest = f", and {wording.plural(len(more), 'more frame')} in {packages}" if more else ""
        lines.append(f"    ({frames.library_file(first['filename'])}:{first['line']} in {first['name']}{rest})")
    if len(lines) > _LINES_IN_A_STACK:
        lines[_LINES_IN_A_STACK - 2 : -1] = ["    ..."]
    return lines
