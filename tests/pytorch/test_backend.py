"""The torch.distributed backend, on real ranks."""

import importlib.util

import pytest

from tests import jobs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


START = "import os, torch, torch.distributed as dist, refcomm.torch\n"
SPAWN = f"""{START}
def work(rank):
    dist.init_process_group("refcomm", init_method="mpi://", %s)
    print("trained alone")
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=%d)
"""


def test_torchrun_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(f"{START}dist.init_process_group('refcomm', init_method='mpi://')")
    arguments = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job = jobs.run(0, [*arguments, "train.py"], tmp_path)
    assert job.status != 0 and "DistBackendError: torchrun started 2" in job.output and "mpiexec -n 2" in job.output


@pytest.mark.parametrize("arguments", ["", "rank=rank, world_size=2"])
def test_spawned_workers_are_refused(arguments, tmp_path):
    (tmp_path / "train.py").write_text(SPAWN % (arguments, 2))
    job = jobs.run(0, ["train.py"], tmp_path)
    assert job.status != 0 and "trained alone" not in job.output, job.output
    assert all(text in job.output for text in ("DistBackendError", "torch.multiprocessing.spawn", "mpiexec -n"))


def test_one_spawned_worker_is_a_world(tmp_path):
    (tmp_path / "train.py").write_text(SPAWN % ("", 1))
    job = jobs.run(0, ["train.py"], tmp_path)
    assert job.status == 0 and "trained alone" in job.output, job.output


def test_a_finalizer_uses_the_backend_at_exit(tmp_path):
    (tmp_path / "train.py").write_text(
        f"{START}dist.init_process_group('refcomm', init_method='mpi://')\n"
        "class Meter:\n"
        "    def __del__(self):\n"
        "        dist.all_reduce(total := torch.ones(1))\n"
        "        print(total.item())\n"
        "        dist.destroy_process_group()\n"
        "meter = Meter()"
    )
    job = jobs.run(2, ["train.py"], tmp_path)
    assert job.status == 0 and job.output.count("2.0") == 2, job.output


def test_the_example_learns(tmp_path):
    job = jobs.run(2, [jobs.ROOT / "examples" / "ddp.py"], tmp_path)
    assert job.status == 0 and float(job.output.partition("accuracy ")[2].partition("%")[0]) > 95, job.output
    assert not (tmp_path / "refcomm-runs").exists()


def test_a_rank_that_raises_ends_the_job_with_its_line(tmp_path):
    lines = [
        "import torch, torch.distributed as dist, refcomm, refcomm.torch",
        "refcomm.init_process_group()",
        "dist.init_process_group('gloo', init_method='mpi://')",
        "model = torch.nn.Linear(2, 2)",
        "model = torch.nn.parallel.DistributedDataParallel(model, process_group=dist.new_group(backend='refcomm'))",
        "loss = model(torch.ones(2 + dist.get_rank())).sum()",
        "loss.backward()",
    ]
    (tmp_path / "train.py").write_text("\n".join(lines))
    job = jobs.run(2, ["train.py"], tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert job.status != 0 and "shapes cannot be multiplied" in job.output, job.output
    (finding,) = jobs.analyze(tmp_path / "refcomm-runs")["findings"]
    assert (finding["kind"], finding["culprits"]) == ("exited", [1])
    assert finding["where"] == {"1": "train.py:6", "0": "train.py:7"}
