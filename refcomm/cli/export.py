"""Write a run in another tool's format.

`--format torch` writes a folder of flight-recorder dumps, `trace_<rank>`, for PyTorch's `torchfrtrace`.
`--format perfetto` writes one Chrome-trace JSON file, for Perfetto or chrome://tracing.
Exits 0, or 2 if the input cannot be read or the output cannot be written.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from refcomm.analysis.sources import open_run
from refcomm.analysis.wording import plural, printable
from refcomm.cli._progress import Progress
from refcomm.records.folder import UnreadableRun
from refcomm.records.model import Run
from refcomm.records.torch_export import write_dumps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="whatever `refcomm analyze` reads")
    parser.add_argument("--format", required=True, choices=sorted(_WRITERS))
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help="where to write")


def run(options: argparse.Namespace) -> int:
    try:
        with Progress("reading records") as progress:
            folder, records = open_run(options.path, progress)
        if options.output.resolve() == folder.resolve():
            raise UnreadableRun(f"{options.output}: expected an output apart from the input")
        written = _WRITERS[options.format](records, folder, options.output)
    except (OSError, UnreadableRun) as error:
        print(printable(f"refcomm export: {error}"), file=sys.stderr)
        return 2
    notes = (f"note: {note}" for note in records.all_notes()[:3])
    print(printable("\n".join([f"{options.output}: {written}", *notes])))
    return 0


def _write_torch(records: Run, source: Path, folder: Path) -> str:
    with Progress("writing dumps") as progress:
        write_dumps(records, folder, progress)
    return f"the dumps of {len(records.records)} of {plural(records.world_size, 'rank')}"


def _write_perfetto(records: Run, source: Path, path: Path) -> str:
    # Not at the top, which every subcommand pays for.
    from refcomm.analysis.diagnosis import diagnose
    from refcomm.analysis.timing.lateness import time_run
    from refcomm.records.output import write_output
    from refcomm.report.perfetto import OPENING, trace_text

    timing = time_run(records, limit=None)
    records.notes += timing.notes
    write_output(path, trace_text(timing, diagnose(records), records.all_notes()), source, OPENING)
    return f"{plural(len(timing.table), 'call')} of {len(records.records)} of {plural(records.world_size, 'rank')}"


_WRITERS = {"torch": _write_torch, "perfetto": _write_perfetto}
