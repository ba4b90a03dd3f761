"""Why a group is broken, in a form that can be sent to its members and raised by each."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field

from refcomm import errors
from refcomm.analysis.finding import ERRORS, Finding
from refcomm.analysis.wording import printable
from refcomm.ranks import fold, unfold
from refcomm.records.model import Json


@dataclass(frozen=True)
class Failure:
    """Ranks are folded, as `ranks.fold` does."""

    group: str
    error: str
    message: str
    incident: str
    culprits: str = ""
    verdicts: list[Json] = field(default_factory=list)
    # The monitored barrier that this ends, if any: its number, who missed it, and a line that says so.
    barrier_seq: int | None = None
    missing: str = ""
    barrier_line: str = ""

    def to_error(self, lead: str = "", in_barrier: bool = False) -> errors.DistError:
        error: errors.DistError
        culprits = unfold(self.culprits)
        if in_barrier or self.error == "MonitoredBarrierError":
            line = f"{self.barrier_line}\n  " if self.barrier_line else ""
            error = errors.MonitoredBarrierError(lead + line + self.message, culprits, unfold(self.missing))
        else:
            error = getattr(errors, self.error)(lead + self.message, culprits)
        if isinstance(error, errors.CollectiveMismatchError):
            error.field = self.verdicts[0].get("field", "")
        error._incident = self.incident
        return error


def report(findings: list[Finding], folder: str | None) -> str:
    """Findings as one message, which ends with where the records are."""
    lines = [finding.message for finding in findings[:3]]
    if folder is not None:
        lines.append(f"  records: {folder}   (refcomm analyze {shlex.quote(folder)})")
    return printable("\n".join(lines))


def verdict_text(finding: Finding, folder: str | None) -> str:
    """As the job's log shows it."""
    return (f"{ERRORS[finding.kind]}: " if finding.kind in ERRORS else "") + report([finding], folder)


def suspicion_text(finding: Finding) -> str:
    check = "lines" if finding.differs == "line" else "buffers"
    advice = f"This may be a bug. REFCOMM_VERIFY={check} checks every call, and REFCOMM_VERIFY=none silences this."
    return f"warning: {finding.message}\n  {advice}"


def local_failure(group: str, error: str, finding: Finding, folder: str | None) -> Failure:
    """A failure that one rank has concluded by itself."""
    message = report([finding], folder)
    return Failure(group, error, message, finding.incident, fold(finding.culprits), [finding.to_stored_json()])
