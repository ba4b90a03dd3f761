"""`make test-gpu`: tries refcomm on a real GPU, which the ranks share, and writes one report."""

import argparse
import functools
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from refcomm.analysis.wording import printable
from tests import jobs
from tests.test_spmd import SPMD, assert_all_ranks_passed, suite_arguments
from tests.watch.harness import RUN, Watched, at, torchrun

TRAINING = Path(__file__).with_name("training.py")
VALUES = ["test_gpu.py::test_each_collective", "test_gpu.py::test_messages_between_host_and_device"]
STREAMS = [
    "test_gpu.py::test_a_stream_that_was_set_with_use_stays_current",
    "test_gpu.py::test_a_thread_that_has_chosen_no_device_stays_on_the_first",
    "test_gpu.py::test_a_call_ends_on_refcomms_thread_while_the_program_sleeps",
    "test_gpu.py::test_a_kernel_that_is_still_running",
]
CHECKS = [
    "test_verify.py::test_a_nan_in_data_that_only_moves",
    "test_verify.py::test_a_gpu_array_that_changes_while_it_is_sent",
    "test_replicas.py::test_a_gpus_array_equals_the_hosts",
]
# Each fault's options, and the kind of its finding.
FAULTS = {
    "late": (["--timeout", 15], "missing"),
    "raises": ([], "exited"),
    "shape": (["--check"], "mismatch"),
    "nan": (["--verify", "finite"], "nonfinite"),
}
# As in the other tests, no traffic leaves the host. Here the libraries also get their ways to a GPU.
ON_A_GPU = {
    "OMPI_MCA_btl": "^tcp,openib,ofi,uct,usnic",
    "UCX_TLS": "sm,self,cuda",
    "UCX_WARN_INVALID_CONFIG": "n",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": 1,
}
SURROUNDINGS = """
import cupy, torch
print("CuPy", cupy.__version__, "with CUDA", cupy.cuda.runtime.runtimeGetVersion())
print("PyTorch", torch.__version__, "with NCCL", torch.cuda.nccl.version())
print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep="\\n")
"""
LINES_KEPT = 80


class Trial:
    """Each way to try something takes a folder and a limit in seconds, and gives what the report is to show."""

    def __init__(self, scratch, is_simulated):
        self.is_simulated, self.settings = is_simulated, ON_A_GPU
        if is_simulated:
            (scratch / "cupy.py").write_text("from tests.gpu import simulated\nsimulated.install()\n")
            self.settings = ON_A_GPU | {"PYTHONPATH": f"{jobs.ROOT}:{scratch}"}

    def program(self, ranks, arguments, folder, limit, must_say=""):
        job = jobs.run(ranks, arguments, folder, limit, **self.settings)
        assert job.status == 0 and must_say in job.output, job.output
        return job.output

    def suite(self, ranks, arrays, tests, folder, limit, **settings):
        if self.is_simulated:
            arrays = "simulated" if arrays == "cuda-interface" else "simulated-cupy"
        selection = "(gpu or arrays)" + " and not unverified" * ("REFCOMM_VERIFY" in settings)
        arguments = suite_arguments(selection, [f"{SPMD}/{test}" for test in tests], no_skips=True)
        job = jobs.run(ranks, arguments, folder, limit, TEST_ARRAYS=arrays, **self.settings, **settings)
        return f"{assert_all_ranks_passed(job, ranks, least=1)} tests on each of {ranks} ranks"

    def watched(self, fault, folder, limit):
        options, kind = FAULTS.get(fault, ([], None))
        ranks, backend = 3 if kind else 2, "gloo" if self.is_simulated else "nccl"
        with Watched(folder, [*torchrun(ranks), *RUN, *options, TRAINING, backend, fault], **ON_A_GPU) as job:
            job.wait(limit)
            job.assert_verdict(kind, [ranks - 1], at(fault, TRAINING)) if kind else job.assert_healthy()
            return job.said

    def phases(self):
        """The limit of each, and its parts, which run side by side. With the limits, all end within 7.5 minutes."""
        part, benchmark = functools.partial, jobs.ROOT / "scripts" / "benchmark_gpu.py"
        basics = {
            "Doctor": part(self.program, 2, ["-m", "refcomm", "doctor"], must_say="in host and GPU memory"),
            "Values on CuPy": part(self.suite, 2, "cupy", VALUES),
            "Values on CUDA torch": part(self.suite, 2, "cuda-torch", VALUES),
            "Streams": part(self.suite, 2, "cupy", STREAMS),
            "Value checks": part(self.suite, 2, "cupy", CHECKS, REFCOMM_VERIFY="all"),
            "Watched NCCL job": part(self.watched, "none"),
        }
        if not self.is_simulated:
            basics["Versions"] = part(self.program, 0, ["-c", SURROUNDINGS])
        yield 75, basics
        yield 25, {"Benchmark, briefly": part(self.program, 2, [benchmark, "--brief"])}
        yield 80, {f"Watched NCCL job: {fault}": part(self.watched, fault) for fault in FAULTS}
        suites = {
            "SPMD suite on CuPy": part(self.suite, 2, "cupy", [""]),
            "SPMD suite on CUDA torch": part(self.suite, 2, "cuda-torch", [""]),
            "SPMD suite on the array interface": part(self.suite, 3, "cuda-interface", [""]),
            "All value checks": part(self.suite, 2, "cupy", ["test_verify.py"], REFCOMM_VERIFY="all"),
        }
        yield 225, suites
        yield 45, {"Benchmark": part(self.program, 2, [benchmark])}


def attempt(name, way, scratch, limit):
    """One part's failure stops no other."""
    began = time.monotonic()
    try:
        result, text = "passed", way(Path(tempfile.mkdtemp(dir=scratch)), limit)
    except Exception as error:
        result = "OUT OF TIME" if str(error).startswith("the job did not end") else "FAILED"
        text = traceback.format_exc()
    seconds = time.monotonic() - began
    # In one write, since parts end side by side.
    print(f"{name}: {result} in {seconds:.0f} s\n" + text * (result != "passed"), end="", flush=True)
    return name, result, seconds, text


def markdown(results, is_simulated, is_whole):
    lines = ["# refcomm on a GPU", ""]
    if is_simulated:
        lines += ["**A rehearsal: the GPU is simulated, also for torch, and gloo stands in for NCCL.**", ""]
    if not is_whole:
        lines += ["The later parts have not run.", ""]
    lines += ["| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {name} | {result} | {seconds:.0f} |" for name, result, seconds, _ in results]
    for name, _, _, text in results:
        if kept := printable(text).strip().splitlines()[-LINES_KEPT:]:
            lines += ["", f"## {name}", "", *(f"    {line}" for line in kept)]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--basics", action="store_true", help="stop after the first minute's parts")
    parser.add_argument("--simulated", action="store_true", help="rehearse without a GPU")
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(8) as threads:
        phases = list(Trial(Path(scratch), options.simulated).phases())
        for number, (limit, parts) in enumerate(phases[:2] if options.basics else phases, 1):
            # A rehearsal is of the harness, on whichever cores there are, and not of the time that it takes.
            limit *= 4 if options.simulated else 1
            running = [threads.submit(attempt, name, way, scratch, limit) for name, way in parts.items()]
            results += [part.result() for part in running]
            # After each phase, so that a run that is cut off leaves what it has found.
            options.output.write_text(markdown(results, options.simulated, number == len(phases)))
    passed = sum(result == "passed" for _, result, _, _ in results)
    print(f"The report is in {options.output}.\n{passed} passed, {len(results) - passed} failed")
    return int(passed < len(results))


if __name__ == "__main__":
    sys.exit(main())
