"""Run an unchanged MPI or PyTorch program, and explain it if it hangs or its ranks disagree.

Start it as the program would be started: `mpirun -n 8 python -m refcomm run app.py ARGS`, or
`torchrun --nproc-per-node 8 -m refcomm run train.py ARGS`.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from pathlib import Path

from refcomm.cli._arguments import duration
from refcomm.config import PACKAGE_FOLDER, parse_checks
from refcomm.integrations import boot
from refcomm.monitor.connection import STACK_SIGNAL
from refcomm.runtime.interception import run_settings
from refcomm.watchdog.link import link


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (PROGRAM | -m MODULE) [ARGS ...]"
    # Otherwise argparse would take the program's own options for abbreviations of these.
    parser.allow_abbrev = False
    parser.add_argument(
        "--timeout", type=duration, metavar="SECONDS", help="end the job when a call has waited this long"
    )
    parser.add_argument("--check", action="store_true", help="compare each blocking collective before it runs")
    parser.add_argument("--verify", metavar="CHECKS", help="some of lines,buffers,finite,replicas; or all, or none")
    parser.add_argument("--strict-send", action="store_true", help="make standard sends wait for their receive")
    parser.add_argument("--leaks", action="store_true", help="list the MPI handles that are never freed")
    parser.add_argument("--no-native", action="store_true", help="leave compiled libraries' MPI calls alone")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def run(options: argparse.Namespace) -> int:
    overrides = {"REFCOMM_CHECK": "1"} if options.check else {}
    if options.timeout:
        overrides["REFCOMM_TIMEOUT"] = str(options.timeout)
    try:
        if options.verify is not None:
            parse_checks(options.verify, "--verify")
            overrides["REFCOMM_VERIFY"] = options.verify
        settings = run_settings(overrides)
        command = [sys.executable, *_interpreter_options(sys.orig_argv[1:]), *_target(options)]
    except ValueError as error:
        print(f"refcomm run: {error}", file=sys.stderr)
        return 2
    # Python itself starts the program, so nothing about `__main__` is imitated, and none of our imports precede it.
    path = os.environ.get("PYTHONPATH")
    link.join(settings)
    flags = {"strict_send": options.strict_send, "leaks": options.leaks, "native": not options.no_native}
    handover = json.dumps(
        {"package": PACKAGE_FOLDER, "path": path, "settings": overrides, "flags": flags}
        | {"files": link.hand_over(), "stack_signal": STACK_SIGNAL}
    )
    search = os.pathsep.join([str(Path(boot.__file__).parent), *([path] if path else [])])
    os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": search, "_REFCOMM_RUN": handover})


def _target(options: argparse.Namespace) -> list[str]:
    if options.module:
        # argparse ends the first list at a "--".
        return ["-m", *options.module, *options.program]
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        raise ValueError("expected a program, or -m and a module")
    if not os.path.exists(program[0]):
        hint = "; leave out the second `python`" if re.fullmatch(r"python[\d.]*", program[0]) else ""
        raise ValueError(f"{program[0]}: no such file{hint}")
    return ["--", *program] if program[0].startswith("-") else list(program)


def _interpreter_options(arguments: list[str]) -> list[str]:
    """Those that this interpreter was given, such as -u, which the program's is to have too."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("tracking cannot start under python -E, -I or -S; leave that option out")
    kept: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if last := re.match(r"(-[^-WXcm]*)[cm]", argument):
            return kept if last[1] == "-" else [*kept, last[1]]
        if not argument.startswith("-") or argument in ("-", "--"):
            break
        kept.append(argument)
        if re.fullmatch(r"-[^-WX]*[WX]|--check-hash-based-pycs", argument):
            kept.append(next(remaining))
    return kept
