"""Everything that the records say about a run, root cause first."""

from __future__ import annotations

from refcomm.analysis import history, wording
from refcomm.analysis.activity import detail_lines, rank_place, rank_state
from refcomm.analysis.aftermath import rewind, unrecorded_peers
from refcomm.analysis.dump_verdicts import temper
from refcomm.analysis.evidence import is_intercepted, known
from refcomm.analysis.finding import KINDS, Finding
from refcomm.analysis.graph import WaitGraph
from refcomm.analysis.lines import find_swaps
from refcomm.analysis.mismatches import victim_of
from refcomm.analysis.stalls import STALL_AGE, explain
from refcomm.analysis.waits import Wait
from refcomm.ranks import name_ranks
from refcomm.records import layout
from refcomm.records.model import ALIVE, KILLED, Json, Record, Run


def wait_graph(run: Run, min_age: float = STALL_AGE) -> WaitGraph:
    """The graph of stalled waits. In a job that died before anything stalled, every wait is evidence."""
    if run.gaps:
        # Dumps do not say when they were taken.
        return WaitGraph(run, 0.0)
    ages = (record.age(call) for record in run.records.values() for call in record.calls if call.is_open)
    return WaitGraph(run, 0.0 if run.over and max(ages, default=0.0) < 2 * min_age else min_age)


def holds_up_the_program(wait: Wait) -> bool:
    """Whether anyone is kept from working. Polling a receive is how a program listens while it works."""
    if any(call.blocks for call in wait.calls.values()):
        return True
    polled = any(call.mode == layout.POLLED for call in wait.calls.values())
    return polled and (wait.call.kind == layout.COLLECTIVE or 0 < len(wait.lost) == len(wait.awaited))


def diagnose(run: Run) -> list[Finding]:
    """The findings about a live or a finished run; none if it is healthy."""
    run = rewind(run)
    mismatches = history.find_mismatches(run)
    verdicts = _recorded_verdicts(run)
    findings = _distinct([*mismatches, *verdicts])
    if is_intercepted(run) and any(verdict.kind in ("misuse", "nonfinite") for verdict in verdicts):
        # That rank has ended the job from inside a call, and what became of the others follows from it.
        return findings

    graph = wait_graph(run)
    # Once the job has had a verdict, what its ranks did next is a consequence.
    troubled = {rank for rank, record in run.records.items() if record.state.get("broken")}
    broken = {name for rank in troubled for name in run.records[rank].state["broken"]} if verdicts else set()
    stalls = []
    for waits in graph.components():
        if roots := [wait for wait in waits if holds_up_the_program(wait) or wait.lost]:
            stalls += [
                finding
                for finding in explain(graph, roots)
                if not (findings and finding.secondary) and troubled.isdisjoint(finding.culprits + finding.waiting)
                # A late rank may enter a call before it hears that the group is broken.
                if finding.group not in broken
                if not (verdicts and run.over and _follows_from_the_end(run, finding))
            ]
    findings = _distinct([*findings, *sorted(stalls, key=lambda finding: KINDS.index(finding.kind))])

    deaths = _deaths(run, findings)
    if deaths or _was_aborted(run):
        # The launcher ended the job for that death, so who was slow at that moment says nothing.
        certain = [
            finding for finding in findings if finding not in stalls or finding.proof or _names_dead(run, finding)
        ]
        findings = certain + deaths
    if run.gaps:
        findings = temper(run, run.gaps, findings)
    return findings or history.find_unreceived(run) or _undecided(run)


def suspicions(run: Run) -> list[Finding]:
    """What is probably a bug, and not surely: those that the job has printed, and any more that its lines show."""
    records = run.records.values()
    stored = [Finding.from_stored_json(one) for record in records for one in record.state.get("warnings", ())]
    unique: dict[str, Finding] = {}
    for finding in stored + (find_swaps(run) if all(one.identity.get("suspects", True) for one in records) else []):
        unique.setdefault(finding.topic, finding)
    return list(unique.values())


def snapshot_text(run: Run) -> str:
    """What every rank is doing, for a job that may be healthy."""
    texts = {}
    for rank in range(run.world_size):
        record = known(run, rank)
        call = record and record.presence == ALIVE and next((c for c in record.calls if c.blocks_now), None)
        texts[rank] = f"in {wording.call_name(call)} {wording.site_text(call.site)}" if call else rank_state(run, rank)
    return "\n".join(wording.folded_lines(texts, run.records))


def _follows_from_the_end(run: Run, stall: Finding) -> bool:
    """The end of a job cuts off calls that were going well, and makes ranks raise for the peers that they lose."""
    were_ended = all(rank in run.records and "ended" in run.records[rank].state for rank in stall.culprits)
    return stall.kind in ("unknown", "transport") or (stall.kind == "exited" and were_ended)


def _distinct(findings: list[Finding]) -> list[Finding]:
    unique: dict[str, Finding] = {}
    for finding in findings:
        unique.setdefault(finding.incident + ("" if finding.culprits else f" {finding.group}"), finding)
    return list(unique.values())


def _recorded_verdicts(run: Run) -> list[Finding]:
    stored: dict[object, Json] = {}
    for record in run.records.values():
        for verdict in record.state.get("verdicts", ()):
            stored.setdefault((verdict["kind"], verdict["culprits"], verdict["group"]), verdict)
    return [Finding.from_stored_json(verdict) for verdict in sorted(stored.values(), key=lambda v: v["time"])]


def _names_dead(run: Run, finding: Finding) -> bool:
    return any(rank in run.records and _died_by_itself(run.records[rank], run) for rank in finding.culprits)


def _was_aborted(run: Run) -> bool:
    return any(record.has_aborted for record in run.records.values())


def _died_by_itself(record: Record, run: Run) -> bool:
    """After an abort, the launcher kills the other ranks, and leaves its mark on only some."""
    return record.presence == KILLED and (bool(record.ending) or not _was_aborted(run))


def _deaths(run: Run, findings: list[Finding]) -> list[Finding]:
    """Ranks that raised, aborted or died on their own, though nobody was waiting for them."""
    named = {rank for finding in findings for rank in finding.culprits}
    had_verdict = any(record.state.get("broken") for record in run.records.values())
    # A launcher ends the job for a rank that exits with an error.
    were_cut_off = run.over and not all(record.has_exited for record in run.records.values())
    raised, aborted, killed, perhaps_victims = [], [], [], []
    unrecorded: set[int] = set()
    for rank, record in run.records.items():
        # As refcomm ends a job, a rank may still raise for the peers that have gone before it.
        had_its_verdict = record.state.get("broken") or "ended" in record.state
        if rank in named or (findings and (had_its_verdict or victim_of(run, rank) is not None)):
            continue
        if record.ending.get("how") == "raised" and (peers := unrecorded_peers(run, record)):
            perhaps_victims.append(rank)
            unrecorded.update(peers)
        elif record.ending.get("how") == "raised":
            raised.append(rank)
        elif record.has_aborted or (were_cut_off and record.state.get("left") and record.ending.get("status")):
            aborted.append(rank)
        elif _died_by_itself(record, run) and not had_verdict:
            killed.append(rank)
    deaths = []
    fates = ("exited", raised, "raised an exception"), ("exited", aborted, "ended the job")
    for kind, ranks, fate in (*fates, ("unresponsive", killed, "died")):
        if ranks:
            deaths.append(about_ranks(run, kind, ranks, f"{name_ranks(ranks)} {fate}."))
    if perhaps_victims and named.isdisjoint(unrecorded):
        head = f"PyTorch failed a call of {name_ranks(perhaps_victims)}, and there is no whole record of"
        deaths.append(about_ranks(run, "unknown", perhaps_victims, f"{head} {name_ranks(sorted(unrecorded))}."))
    return deaths


def about_ranks(run: Run, kind: str, ranks: list[int], head: str) -> Finding:
    """A finding that needs no wait. Its culprits are `ranks`, unless it is of the kind "unknown"."""
    lines = wording.folded_lines({rank: rank_state(run, rank) for rank in ranks}, run.records)
    where = {str(rank): rank_place(run.records[rank]) for rank in ranks[:64] if rank in run.records}
    message = "\n".join([head, *lines, *detail_lines(run, ranks)])
    return Finding(kind, [] if kind == "unknown" else ranks, message, where=where)


def _undecided(run: Run) -> list[Finding]:
    """A run cannot be called healthy if part of it is not on record, or if it was cut off."""
    lacking = [rank for rank in range(run.world_size) if known(run, rank) is None]
    cut_off = [rank for rank, record in run.records.items() if run.over and not record.has_exited]
    cut_off = cut_off or [rank for rank, record in run.records.items() if run.over and record.state.get("closing")]
    if reason := next(filter(None, (record.state.get("ended") for record in run.records.values())), None):
        return [Finding("unknown", [], f"refcomm ended the job: {reason}.\n{snapshot_text(run)}")]
    if lacking:
        return [
            Finding("unknown", [], f"no fault is on record, but there is no whole record of {name_ranks(lacking)}.")
        ]
    if cut_off:
        head = f"{name_ranks(cut_off)} did not finish, but nobody was waiting and no rank is known to have died first."
        return [Finding("unknown", [], f"{head}\n{snapshot_text(run)}")]
    return []
