"""Follows waits to their root causes, and words each as a finding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from refcomm.analysis import locks, wording
from refcomm.analysis.activity import detail_lines, rank_place, rank_state
from refcomm.analysis.evidence import has_entered, is_intercepted, known
from refcomm.analysis.finding import KINDS, Finding
from refcomm.analysis.graph import Node, WaitGraph, reach
from refcomm.analysis.lines import parting_in
from refcomm.analysis.mismatches import victim_of
from refcomm.analysis.near_misses import near_misses
from refcomm.analysis.waits import Wait
from refcomm.ranks import name_ranks
from refcomm.records import layout
from refcomm.records.frames import file_and_line, is_thread_runner
from refcomm.records.model import ALIVE, KILLED, Run

# A wait shorter than this is how healthy jobs look.
STALL_AGE = 1.0
# In a job that was killed outright, a rank seen alive this long into a wait is what held the others up.
_ALIVE_FOR = 2.5
_PLACES_LISTED = 64


def explain(graph: WaitGraph, roots: Iterable[Wait]) -> list[Finding]:
    """Why `roots` have not ended, root cause first."""
    nodes = reach(roots, graph.targets)
    waits = [node for node in nodes if isinstance(node, Wait)]
    findings = [_mismatch(graph, wait, wait.mismatch) for wait in waits if wait.mismatch]

    far_ends: dict[str, dict[int, Wait]] = defaultdict(dict)
    # The most direct wait for a rank is the one that says most about it.
    for wait in sorted(waits, key=lambda wait: (len(wait.awaited), wait.call.created)):
        for rank in graph.targets(wait):
            if isinstance(rank, int) and (rank in wait.lost or rank not in graph.blocked):
                far_ends[_kind_of(graph.run, rank, wait)].setdefault(rank, wait)
    findings += [_absence(graph, kind, awaited) for kind, awaited in far_ends.items()]
    if lags := [wait for wait in waits if wait.completed_on]:
        findings.append(_left_behind(graph, lags))
    if cycle := graph.on_cycles(nodes):
        findings.append(_deadlock(graph, cycle))
    if unseen := [wait for wait in waits if wait.unseen and not wait.mismatch]:
        findings.append(_unseen(graph, unseen))
    if not findings and waits:
        findings.append(_transport(graph, next((wait for wait in waits if wait.met), waits[0])))
    return sorted(findings, key=lambda finding: KINDS.index(finding.kind))


def _kind_of(run: Run, rank: int, wait: Wait) -> str:
    record = known(run, rank)
    if record is None or record.presence != ALIVE:
        return "unresponsive"
    if rank in wait.lost:
        return "exited"
    # Where a monitor could have seen one rank die first, the others' fate is no evidence.
    killed_outright = run.over and not record.ending and "monitor" not in record.identity
    return "unresponsive" if killed_outright and wait.age(run) < _ALIVE_FOR else "missing"


def _victims(graph: WaitGraph, causes: Iterable[Node], culprits: Iterable[int]) -> dict[int, Wait]:
    """The ranks held up by `causes`, each with its wait, nearest first."""
    victims: dict[int, Wait] = {}
    for node in reach(causes, graph.sources):
        if isinstance(node, Wait):
            for rank, call in node.calls.items():
                if rank not in victims or (call.blocks and not victims[rank].calls[rank].blocks):
                    victims[rank] = node
    for rank in culprits:
        victims.pop(rank, None)
    return victims


def _waiting_text(run: Run, wait: Wait, rank: int, beside: Wait | None) -> str:
    call = wait.calls[rank]
    if call.spec.unseen is not None:
        return f"inside {call.op} {wording.site_text(call.site)}"
    what = wording.spec_text(call.spec, call.op) if call.kind == layout.COLLECTIVE else wording.call_name(call)
    if wait is not beside and call.kind == layout.COLLECTIVE:
        what += f" #{call.collective_seq} on group {call.group}"
    behind = ""
    if wait is not beside and call.kind == layout.COLLECTIVE and wait.awaited:
        behind = f", for {name_ranks(wait.awaited)}"
    # PyTorch's calls count as polled from their start.
    is_polled = call.mode == layout.POLLED and not run.records[rank].watches_pytorch
    verb = "waiting in" if call.blocks else "polls for" if is_polled else "started"
    return f"{verb} {what} {wording.site_text(call.site)}{behind}"


def _callers(graph: WaitGraph, ranks: list[int]) -> dict[int, str]:
    """The program's own line, where a rank waits on a thread, or for a request that it made elsewhere."""
    texts = {}
    for rank in ranks:
        for wait in graph.blocked.get(rank, [])[:1]:
            frame, site = wording.program_frame(graph.run.records[rank]), wait.calls[rank].site
            on_main = is_intercepted(graph.run) and site.get("thread_name") == "MainThread"
            if frame and (on_main or is_thread_runner(site)) and file_and_line(frame) != file_and_line(site):
                texts[rank] = f"the program is at {wording.frame_text(frame)}"
    return texts


def _waiting_place(run: Run, wait: Wait, rank: int) -> str:
    site, frame = wait.calls[rank].site, wording.program_frame(run.records[rank])
    return file_and_line(frame if frame and is_thread_runner(site) else site)


def _finding(
    graph: WaitGraph, kind: str, culprits: list[int], wait: Wait, lines: list[str], causes: Iterable[Node]
) -> Finding:
    """Complete a finding with those who wait because of it."""
    victims = _victims(graph, causes, culprits)
    texts = {rank: _waiting_text(graph.run, other, rank, wait) for rank, other in victims.items()}
    where = {}
    for rank in culprits[:_PLACES_LISTED]:
        if rank in graph.blocked:
            where[str(rank)] = _waiting_place(graph.run, graph.blocked[rank][0], rank)
        elif rank in graph.run.records:
            where[str(rank)] = rank_place(graph.run.records[rank])
    where |= {str(rank): _waiting_place(graph.run, victims[rank], rank) for rank in list(victims)[:_PLACES_LISTED]}
    call = wait.call
    seq = call.collective_seq if call.kind == layout.COLLECTIVE else None
    callers = _callers(graph, [*culprits, *victims])
    lines = lines + wording.folded_lines(texts) + wording.folded_lines(callers)
    stuck = [rank for rank in culprits if rank in graph.blocked]
    absent = [rank for rank in culprits if rank not in graph.blocked]
    message = "\n".join(lines) + parting_in(graph.run, wait.group)
    message = "\n".join([message, *detail_lines(graph.run, absent, [*stuck, *sorted(victims)])])
    return Finding(kind, culprits, message, sorted(victims), call.group, seq, call.op, where)


def _mismatch(graph: WaitGraph, wait: Wait, found: Finding) -> Finding:
    message = "\n".join([found.message, *_hints(graph.run, [wait])])
    return replace(found, message=message, waiting=sorted(_victims(graph, [wait], found.culprits)))


def _absence(graph: WaitGraph, kind: str, awaited: dict[int, Wait]) -> Finding:
    run, culprits = graph.run, sorted(awaited)
    wait = next(iter(awaited.values()))
    age, call = wait.age(run), wait.call
    subject = f"{wording.call_name(call)} on {wait.about}"
    have_died = all(rank in run.records and run.records[rank].presence == KILLED for rank in culprits)
    if kind == "exited" or have_died:
        fate = "died" if have_died else run.records[culprits[0]].ending.get("fate", "exited")
        head = f"{subject} cannot complete: {name_ranks(culprits)} {'has' if len(culprits) == 1 else 'have'} {fate}."
    else:
        head = f"{subject} has waited {wording.duration(age)} for {name_ranks(culprits)}."
    lines = [
        head,
        *wording.folded_lines({rank: _absent_text(run, rank, awaited[rank]) for rank in culprits}, run.records),
    ]
    first = run.records.get(culprits[0])
    is_in_a_call = first and any(call.is_open and call.mode != layout.UNWATCHED for call in first.calls)
    if kind == "missing" and first and first.may_use_mpi_unseen and not is_in_a_call:
        lines.append(f"  rank {first.rank} is in no tracked call; it may be in MPI that refcomm cannot see")
    lines += wording.folded_lines(_polls(graph, set(culprits))) + _hints(run, [wait])
    finding = _finding(graph, kind, culprits, wait, lines, culprits)

    endings = [run.records[rank].ending if rank in run.records else {} for rank in culprits]
    if kind == "exited":
        finding.proof = "exited"
        if wait.stray and all(ending.get("how") not in ("raised", "aborted") for ending in endings):
            finding.kind = "unmatched_p2p"
        blamed = {rank: victim_of(run, rank) for rank in culprits}
        finding.secondary = None not in blamed.values()
        finding.culprits = sorted(
            {one for rank, ranks in blamed.items() for one in ([rank] if ranks is None else ranks)}
        )
    elif have_died:
        finding.proof = "exited"
    else:
        return _unless(_doubt(run, kind, culprits, age), finding)
    return finding


def _left_behind(graph: WaitGraph, lags: list[Wait]) -> Finding:
    run = graph.run
    waits = dict(sorted((rank, wait) for wait in lags for rank in wait.calls))
    culprits, is_one = list(waits), len(waits) == 1
    head = (
        f"{name_ranks(culprits)} {'has' if is_one else 'have'} not finished a call that {'its' if is_one else 'their'} "
        f"peers have completed: {'its' if is_one else 'their'} GPU has failed or is stuck."
    )
    texts = {
        rank: f"{wording.call_name(wait.call)} on {wait.about} {wording.site_text(wait.call.site)} "
        f"has completed on {name_ranks(wait.completed_on)}"
        for rank, wait in waits.items()
    }
    lines = [head, *wording.folded_lines(texts, run.records)]
    finding = _finding(graph, "unresponsive", culprits, waits[culprits[0]], lines, culprits)
    return _unless(_doubt(run, "missing", culprits, min(wait.age(run) for wait in lags)), finding)


def _unless(doubt: str | None, finding: Finding) -> Finding:
    if doubt is None:
        return finding
    return replace(
        finding, kind="unknown", culprits=[], message=f"the cause is not certain: {doubt}.\n  {finding.message}"
    )


def _polls(graph: WaitGraph, ranks: set[int]) -> dict[int, str]:
    """A rank that polls could still act, so it is late and not deadlocked. What it polls for may be why."""
    polled = (wait for wait in graph.waits if wait.call.mode == layout.POLLED and wait.call.kind != layout.COLLECTIVE)
    return {
        rank: _waiting_text(graph.run, wait, rank, None) for wait in polled for rank in ranks.intersection(wait.calls)
    }


def _hints(run: Run, waits: Iterable[Wait]) -> list[str]:
    found = (hint for wait in waits for hint in (wait.stray, *near_misses(run, wait)) if hint)
    return [f"  {hint}" for hint in list(dict.fromkeys(islice(found, _PLACES_LISTED)))[:3]]


def _unseen(graph: WaitGraph, waits: list[Wait]) -> Finding:
    run, wait = graph.run, waits[0]
    inside = sorted({rank for other in waits for rank in other.calls})
    what = f"{'calls' if wait.call.spec.queued else 'MPI'} that refcomm cannot see"
    head = (
        f"the cause is not certain: for {wording.duration(wait.age(run))}, {name_ranks(inside)} "
        f"{'has' if len(inside) == 1 else 'have'} been in {what} ({wait.call.op} {wait.unseen})."
    )
    finding = _finding(graph, "unknown", [], wait, [head], waits)
    rest = set(range(run.world_size)).difference(finding.waiting)
    texts = {
        rank: _waiting_text(run, graph.blocked[rank][0], rank, None) if rank in graph.blocked else rank_state(run, rank)
        for rank in sorted(rest)[:_PLACES_LISTED]
    }
    finding.message = "\n".join([finding.message, *wording.folded_lines(texts)])
    finding.group = finding.collective_seq_id = None
    return finding


def _absent_text(run: Run, rank: int, wait: Wait) -> str:
    record, call, text = known(run, rank), wait.call, rank_state(run, rank)
    group = record and record.groups.get(wait.group.name)
    if record and group and group.closed and not record.has_exited and record.presence == ALIVE:
        return f"destroyed the group; {wording.last_call_text(record)}"
    if record is None or not text.startswith("alive;"):
        return text
    if record.state.get("diverted"):
        owed = "in a signal handler or other code of the program's that runs inside its call"
    elif call.spec.lock:
        owed = "has not released it" if rank in locks.holders(run, next(iter(wait.calls)), call) else "is outside MPI"
    elif call.spec.awaits:
        owed = f"has not called {call.spec.awaits}"
    elif call.kind != layout.COLLECTIVE:
        owed = "has not sent it" if call.kind == layout.RECV else "has not received it"
    elif has_entered(record, call.group, call.collective_seq):
        owed = f"has not waited for #{call.collective_seq}"
    else:
        owed = f"never entered #{call.collective_seq}"
    return text.replace("alive;", f"alive, {owed};", 1)


def _doubt(run: Run, kind: str, ranks: list[int], age: float) -> str | None:
    """Why the records do not justify blaming ranks that are awaited, if they do not."""
    records = [known(run, rank) for rank in ranks]
    unrecorded = [rank for rank, record in zip(ranks, records, strict=True) if not record and rank not in run.silent]
    if unrecorded and len(ranks) > 1:
        return f"there is no whole record of {name_ranks(unrecorded)}"
    if not run.over or not all(record and record.presence == ALIVE for record in records):
        return None
    if kind == "missing":
        return "the job was ended while it was still making progress" if age < STALL_AGE else None
    # All died within moments. A rank that was not waiting may have died first, whether or not it was awaited.
    at_work = [
        rank
        for rank, record in run.records.items()
        if not record.ending and not any(call.blocks_now for call in record.calls)
    ]
    return f"the job was killed, and any of {name_ranks(at_work)} may have died first" if len(at_work) > 1 else None


def _deadlock(graph: WaitGraph, cycle: list[int]) -> Finding:
    waits = {
        rank: next((wait for wait in graph.blocked[rank] if wait in graph.stuck), graph.blocked[rank][0])
        for rank in cycle
    }
    certain = all(wait in graph.hopeless for wait in waits.values())
    strays = any(wait.stray for wait in waits.values())
    how = "waits for itself" if len(cycle) == 1 else "wait for each other"
    lines = [f"{'deadlock' if certain else 'possible deadlock'}: {name_ranks(cycle)} {how}."]
    lines += _hints(graph.run, waits.values())
    texts = {rank: _waiting_text(graph.run, wait, rank, None) for rank, wait in waits.items()}
    lines += wording.folded_lines(texts, graph.run.records)
    ways_out = {rank: f"{way}, so the cycle could still break" for rank in cycle if (way := graph.way_out(rank))}
    lines += wording.folded_lines(ways_out)
    finding = _finding(graph, "unmatched_p2p" if strays else "deadlock", cycle, waits[cycle[0]], lines, cycle)
    finding.proof = "deadlock" if certain else None
    return finding


def _transport(graph: WaitGraph, wait: Wait) -> Finding:
    age = wait.age(graph.run)
    subject = f"{wording.call_name(wait.call)} on {wait.about}"
    hints = _hints(graph.run, [wait]) if wait.met else []
    if hints or not wait.met or age < STALL_AGE / 2:
        head = f"the cause is not certain: {subject} was under way, and no rank is known to hold it up."
        return _finding(graph, "unknown", [], wait, [head, *hints], [wait])
    head = (
        f"{subject} has not finished after {wording.duration(age)}, though every rank has made its call: "
        "the transfer is slow, or the network or the library is at fault."
    )
    return _finding(graph, "transport", [], wait, [head], [wait])
