"""The `refcomm` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from refcomm._version import __version__
from refcomm.cli import analyze

_COMMANDS = {"analyze": analyze}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="refcomm", description="Tools for jobs that run on refcomm.")
    parser.add_argument("--version", action="version", version=f"refcomm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    options = parser.parse_args(arguments)
    return int(_COMMANDS[options.command].run(options))
