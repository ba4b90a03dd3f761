"""Write a run as one HTML page that works offline.

It shows the verdict, a timeline, who waits for whom, and time and bytes for each line.
Exits 0 whatever the verdict, or 2 if the input cannot be read or the output cannot be written.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="whatever `refcomm analyze` reads")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE.html", help="where to write")


def run(options: argparse.Namespace) -> int:
    # Every subcommand's module is imported whichever is run, on each rank of `refcomm run` too.
    from refcomm.analysis.diagnosis import diagnose
    from refcomm.analysis.sources import headline, open_run
    from refcomm.analysis.wording import printable
    from refcomm.records.folder import UnreadableRun
    from refcomm.records.output import write_output
    from refcomm.report.page.document import OPENING, page_text

    try:
        folder, records = open_run(options.path)
        page = page_text(folder.resolve().name, records, diagnose(records))
        write_output(options.output, [page], folder, OPENING)
    except (OSError, UnreadableRun) as error:
        print(printable(f"refcomm report: {error}"), file=sys.stderr)
        return 2
    print(printable(f"{options.output}: {headline(records)}"))
    return 0
