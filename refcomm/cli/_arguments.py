"""Types of arguments that several subcommands take."""

from __future__ import annotations

import argparse

from refcomm.config import seconds


def duration(text: str) -> float:
    try:
        return seconds(float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}") from None
