"""Say why a live or a finished run is stuck or has failed, or why a healthy one is slow.

Exits 0 for no finding, 1 for any finding, and 2 for input that cannot be read.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from refcomm.analysis.diagnosis import diagnose, suspicions
from refcomm.analysis.finding import Finding
from refcomm.analysis.sources import count_calls, headline, open_run
from refcomm.analysis.wording import clip, printable
from refcomm.cli._progress import Progress
from refcomm.records.folder import UnreadableRun
from refcomm.records.model import Json, Run

_LINES_OF_FINDINGS = 16
_NOTES_SHOWN = 3
_NOT_TIMED: Json = {"stragglers": [], "causes": [], "time": None, "lines": []}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        metavar="PATH",
        help="a run's folder, the folder above it for the newest run, or a folder of PyTorch dumps",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(options: argparse.Namespace) -> int:
    try:
        with Progress("reading records") as progress:
            folder, records = open_run(options.path, progress if sys.stderr.isatty() else None)
    except UnreadableRun as error:
        print(printable(f"refcomm analyze: {error}"), file=sys.stderr)
        return 2
    findings, warnings = diagnose(records), suspicions(records)
    slowness, summary = (_NOT_TIMED, []) if findings else _slowness(records)
    if options.json:
        document: Json = {"version": 1, "world_size": records.world_size, "calls": count_calls(records)}
        for key, listed in (("findings", findings), ("warnings", warnings)):
            document[key] = [finding.to_public_json() for finding in listed]
        print(json.dumps(document | {"notes": records.all_notes()} | slowness))
    else:
        suspected = [f"warning: {warning.message}" for warning in warnings[:_NOTES_SHOWN]]
        print(printable(_text(folder, records, findings, suspected + summary)))
    return 1 if findings else 0


def _slowness(records: Run) -> tuple[Json, list[str]]:
    """As JSON, and as lines."""
    # Not at the top, which every subcommand pays for.
    from refcomm.analysis.timing.lateness import time_run
    from refcomm.analysis.timing.profile import find_profile
    from refcomm.analysis.timing.summary import summarize

    summary = summarize(find_profile(time_run(records)))
    return summary.to_public_json(), summary.lines()


def _text(folder: Path, records: Run, findings: list[Finding], summary: list[str]) -> str:
    lines: list[str] = []
    for index, finding in enumerate(findings):
        own = f"[{finding.kind}] {finding.message}".splitlines()
        if lines and len(lines) + len(own) > _LINES_OF_FINDINGS:
            lines.append(f"... and {len(findings) - index} more; --json lists all.")
            break
        lines += own
    found = records.all_notes()
    notes = [f"note: {clip(note)}" for note in found[:_NOTES_SHOWN]]
    if len(found) > _NOTES_SHOWN:
        notes.append(f"note: {len(found) - _NOTES_SHOWN} more; --json lists all.")
    return "\n".join([f"{folder}: {headline(records)}", *(lines or ["No fault found."]), *summary, *notes])
