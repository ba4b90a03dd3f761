"""Holds back the conclusions that PyTorch's dumps cannot support, since they know less than a record does."""

from __future__ import annotations

import re
from dataclasses import replace

from refcomm.analysis.finding import Finding
from refcomm.ranks import name_ranks
from refcomm.records.dump_entries import GIVEN_UP
from refcomm.records.model import Gaps, Run

# Dumps lack the root or the split sizes of the other operations, so ranks may disagree in those unseen.
_FULLY_RECORDED = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_UNSUPPORTED = {
    # A dump says neither when it was taken nor when a call was given up, so no wait has a known length.
    r"has waited [\d.]+ s for": "is waiting for",
    r"has not finished after [\d.]+ s": "has not finished",
    "left no record": "left no dump",
    # Gloo calls a collective finished that has failed.
    r"\n  it completed without an error.*": "",
}


def temper(run: Run, gaps: Gaps, findings: list[Finding]) -> list[Finding]:
    tempered = [_temper(run, gaps, finding) for finding in findings]
    # A rank without a dump may be waiting like all the others, for a culprit that is on record.
    if any(rank in run.records for finding in tempered for rank in finding.culprits):
        tempered = [finding for finding in tempered if not finding.culprits or finding.culprits[0] in run.records]
    mismatched = {finding.group for finding in tempered if finding.kind == "mismatch"}
    # Once a group is out of step, who waits for whom in it is an echo.
    tempered = [finding for finding in tempered if finding.kind == "mismatch" or finding.group not in mismatched]
    decided = [finding for finding in tempered if finding.kind not in ("transport", "unknown")]
    loose = [
        Finding("unknown", [], f"the cause is not certain: {name_ranks(ranks)} {why}.")
        for why, ranks in gaps.loose_ends.items()
    ]
    return decided or _merge_doubts(tempered) or loose


def _merge_doubts(findings: list[Finding]) -> list[Finding]:
    """One finding for each reason to be uncertain, however many waits it concerns."""
    merged: dict[str, Finding] = {}
    for finding in findings:
        first = merged.setdefault(finding.message.partition("\n")[0], finding)
        first.waiting = sorted({*first.waiting, *finding.waiting})
    return list(merged.values())


def _is_stalled(run: Run, finding: Finding) -> bool:
    """Whether a culprit has given up on a call, or any other rank has one open."""
    return any(
        (record.packed["failed"] == GIVEN_UP).any()
        if rank in finding.culprits
        else any(c.is_open for c in record.calls)
        for rank, record in run.records.items()
    )


def _temper(run: Run, gaps: Gaps, finding: Finding) -> Finding:
    message = finding.message
    for claim, instead in _UNSUPPORTED.items():
        message = re.sub(claim, instead, message)
    doubt = None
    if finding.kind == "transport":
        if finding.op not in _FULLY_RECORDED:
            doubt = "the dumps do not show whether the ranks agree on the root or the sizes"
        elif gaps.doubts or len(run.records) < run.world_size:
            doubt = "not every rank's dump can be relied on"
    elif finding.kind != "mismatch":
        doubt = next((gaps.doubts[rank] for rank in finding.culprits or finding.waiting if rank in gaps.doubts), None)
    if finding.kind == "unresponsive" and finding.culprits[0] in run.records and not _is_stalled(run, finding):
        doubt = doubt or f"nobody else is waiting, so the dump of {name_ranks(finding.culprits)} may just be older"
    if finding.kind in ("transport", "unknown") and finding.group in gaps.unlisted:
        doubt = f"the members of group {finding.group} are not on record, and one may never have used it"
    if doubt is None:
        return replace(finding, message=message)
    message = f"the cause is not certain: {doubt}.\n  {message.removeprefix('the cause is not certain: ')}"
    return replace(finding, kind="unknown", culprits=[], message=message, proof=None)
