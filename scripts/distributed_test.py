"""Run the CPU tests of `distributed_test`, which ships in PyTorch's wheel, on the refcomm backend.

mpiexec -n 3 python scripts/distributed_test.py [PATTERN]

It needs expecttest. Each test gets a process group of its own, as under PyTorch's runner.
"""

import argparse
import contextlib
import io
import os
import re
import shutil
import sys
import tempfile
import traceback
import unittest
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI

import refcomm.torch  # noqa: F401

comm = MPI.COMM_WORLD

# Tests that PyTorch does not skip by itself, and why they do not apply.
EXCLUDED = {}


def load_suite(folder):
    """The module reads its settings on import."""
    os.environ.update(BACKEND="refcomm", WORLD_SIZE=str(comm.size), TEMP_DIR=str(folder), INIT_METHOD="mpi://")
    from torch.testing._internal import common_distributed, common_utils

    for feature in ("ddp", "subgroup", "plugin"):
        common_distributed.DistTestCases.backend_feature[feature].add("refcomm")
    from torch.testing._internal.distributed import distributed_test

    class Suite(common_utils.TestCase, distributed_test.DistributedTest._DistTestBase):
        rank, world_size, init_method = comm.rank, comm.size, "mpi://"
        file_name = str(folder / "file")

        def _barrier(self, wait_for=None, timeout=None):
            # The suite's own polls files ten times a second.
            if wait_for in (None, comm.size):
                comm.Barrier()

    return Suite, {skip.exit_code: skip.message for skip in common_distributed.TEST_SKIPS.values()}


def run_test(suite, name, skips):
    """The outcome on this rank, and its reason."""
    method = getattr(suite(name), name)
    if name in EXCLUDED:
        return "excluded", EXCLUDED[name]
    if getattr(method, "__unittest_skip__", False):
        return "skipped", method.__unittest_skip_why__
    torch.manual_seed(1234)
    dist.init_process_group("refcomm", init_method="mpi://", timeout=timedelta(seconds=60))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            method()
    except unittest.SkipTest as skip:
        return "skipped", str(skip)
    except SystemExit as leaving:
        return ("skipped", skips[leaving.code]) if leaving.code in skips else ("failed", repr(leaving))
    except Exception:
        return "failed", f"on rank {comm.rank}:\n{traceback.format_exc()}"
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the tests whose names match this")
    parser.add_argument("--verbose", action="store_true", help="print the outcome of every test")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    folder = Path(comm.bcast(tempfile.mkdtemp() if comm.rank == 0 else None))
    for part in ("barrier", "test_dir"):
        (folder / part).mkdir(exist_ok=True)
    os.environ.setdefault("REFCOMM_DIR", str(folder / "records"))
    suite, skips = load_suite(folder)
    outcomes, reasons = Counter(), Counter()
    for name in unittest.TestLoader().getTestCaseNames(suite):
        if not re.search(options.pattern, name):
            continue
        views = comm.allgather(run_test(suite, name, skips))
        outcome, reason = next((view for view in views if view[0] == "failed"), views[0])
        outcomes[outcome] += 1
        if outcome in ("skipped", "excluded"):
            reasons[f"{outcome}: {reason}"] += 1
        if comm.rank == 0 and (outcome == "failed" or options.verbose):
            print(f"{name} {outcome} {reason}", flush=True)
    comm.Barrier()
    if comm.rank == 0:
        shutil.rmtree(folder, ignore_errors=True)
        for reason, count in reasons.most_common():
            print(f"{count:4} {reason}")
        print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(outcomes["failed"] > 0 or not outcomes["passed"])


if __name__ == "__main__":
    sys.exit(main())
