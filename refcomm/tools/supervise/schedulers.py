"""How each scheduler starts one more process on every node of a job."""

from __future__ import annotations

from collections.abc import Mapping

# srun takes these for options, which do not suit a step of one task a node.
_FOR_THE_RANKS = (
    "SLURM_GPUS",
    "SLURM_NTASKS_PER_",
    "SLURM_CPUS_PER_GPU",
    "SLURM_TRES_",
    "SLURM_CPU_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
)


def on_each_node(environ: Mapping[str, str]) -> list[str] | None:
    """The words to put before a command; None outside a batch job."""
    if nodes := environ.get("SLURM_JOB_NUM_NODES"):
        # With --overlap, the step takes no processor, memory or GPU from the ranks.
        shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpus-per-task=1"]
        manner = ["--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--quiet"]
        unset = [f"--unset={name}" for name in environ if name.startswith(_FOR_THE_RANKS)]
        return ["env", *unset, "srun", "--overlap", "--job-name=refcomm-monitor", *shape, *manner]
    if environ.get("PBS_JOBID"):
        # Its tasks get none of the job's environment, and Python may need these to start.
        kept = [f"{name}={environ[name]}" for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if name in environ]
        return ["pbsdsh", "--", "/usr/bin/env", *kept]
    return None
