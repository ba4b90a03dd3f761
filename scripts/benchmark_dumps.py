"""Time `refcomm analyze` against PyTorch's torchfrtrace on the same dumps, in which one rank skips the last call.

python scripts/benchmark_dumps.py

It needs torch and tabulate.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.dumps import Recorder  # noqa: E402


def measure(arguments, sign_of_success):
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = child.stdout.read().decode()
    usage = os.wait4(child.pid, 0)[2]
    if sign_of_success not in output:
        raise SystemExit(f"{arguments[1]} did not find the fault:\n{output}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--entries", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(options.ranks):
            recorder = Recorder(rank, {"0": range(options.ranks)}, ring=options.entries)
            for step in range(options.entries - 1):
                recorder.collective(sizes=(1024, 1 + step % 50), line=10 + step % 7)
            if rank != 1:
                recorder.collective(state="scheduled")
            recorder.write(Path(folder))
        ours = measure(["-m", "refcomm", "analyze", folder], "waiting for rank 1.")
        theirs = measure(["-m", "torch.distributed.flight_recorder.fr_trace", folder], "missing ranks: {1}")
    print(f"{options.ranks} ranks x {options.entries} entries")
    for name, (seconds, mib) in (("torchfrtrace", theirs), ("refcomm analyze", ours)):
        print(f"{name:16} {seconds:6.1f} s {mib:7.0f} MiB")
    print(f"{'ratio':16} {theirs[0] / ours[0]:6.1f} x {theirs[1] / ours[1]:7.1f} x")


if __name__ == "__main__":
    main()
