"""Runs the examples in the public docstrings. Each rank runs `python -m tests.docstrings SETUP`.

An example is a doctest session that has `np`, `dist` and `rank`, and a new world. An expected line that ends in
`# rank N` applies to that rank only. A line before the session, such as "On 4 ranks:", asks for another setup.
"""

import doctest
import inspect
import os
import re
import sys
from unittest import mock

import numpy as np

import refcomm as dist
from refcomm.core.work import Future
from refcomm.tracing.graph import Graph

USUAL, FOUR_RANKS, TORCHRUN = "On 2 ranks:", "On 4 ranks:", "Under `torchrun`:"
ON_GPUS = "With two GPUs:"
SETTING = re.compile(r"^ *With `(REFCOMM_\w+)=(\w+)`:$", re.MULTILINE)
ONE_RANKS_LINE = re.compile(r"^(.*?) +# rank (\d+)$\n?", re.MULTILINE)


def public_objects():
    """By name: the public functions and classes, the classes that they return, and the members of all of those."""
    named = {name: getattr(dist, name) for name in dist.__all__} | {"Future": Future, "Graph": Graph}
    found = {name: value for name, value in named.items() if callable(value)}
    for owner in (dist.Work, dist.ProcessGroup, Future, Graph):
        for name, member in vars(owner).items():
            overrides = any(name in vars(base) for base in owner.__mro__[1:])
            if (not name.startswith("_") or name == "__call__") and not overrides:
                found[f"{owner.__name__}.{name}"] = member
    return found


def examples(setup):
    """The docstrings that have an example for this setup, by name."""
    if setup == TORCHRUN:
        from refcomm.torch import watch

        return {"watch": watch.__doc__}
    texts = {name: inspect.cleandoc(value.__doc__ or "") for name, value in public_objects().items()}
    return {name: text for name, text in texts.items() if ">>>" in text and (FOUR_RANKS in text) == (setup != USUAL)}


def failures(name, text, rank):
    """Run a docstring's example as this rank, and return doctest's report, which is empty if it has passed."""
    own = ONE_RANKS_LINE.sub(lambda line: f"{line[1]}\n" if int(line[2]) == rank else "", text)
    session = doctest.DocTestParser().get_doctest(own, {"np": np, "dist": dist, "rank": rank}, name, None, None)
    report = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(session, out=report.append)
    return "".join(report)


def failures_in_a_new_world(name, text):
    if ON_GPUS in text:
        from tests.gpu import simulated

        simulated.install()
    with mock.patch.dict(os.environ, SETTING.findall(text)):
        dist.init_process_group()
    report = failures(name, text, dist.get_rank())
    if dist.is_initialized():
        dist.destroy_process_group()
    return report


def main(setup):
    for name, text in examples(setup).items():
        if setup == TORCHRUN:
            report = failures(name, text, int(os.environ["RANK"]))
        else:
            report = failures_in_a_new_world(name, text)
        os.write(1, (report or f"passed: {name}\n").encode())
    if setup != TORCHRUN:
        # A job whose last world was left too early exits with an error, and some examples do that.
        dist.init_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
