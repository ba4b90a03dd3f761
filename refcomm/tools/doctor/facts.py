"""What the doctor finds out, with no judgement. A field is None until its step has run."""

from __future__ import annotations

from dataclasses import dataclass, field

# The steps of an examination, as they end the phrase "while ...".
SETTINGS = "reading the settings"
POINTER = "trying a device pointer"
GPU = "choosing a GPU"
LOAD = "loading MPI"
INIT = "in MPI_Init"
UCC = "loading UCC"
MEET = "exchanging facts with the other ranks"
RECORDS = "trying the records folder"
COLLECTIVE = "running a collective"
FINALIZE = "in MPI_Finalize"
# In these a rank waits for others, so being stuck there does not make it the culprit.
JOINT_STEPS = (INIT, MEET, COLLECTIVE, FINALIZE)


@dataclass
class Facts:
    """One rank's. They travel as JSON, so that ranks whose Python or refcomm differs can still be compared."""

    rank: int = 0
    host: str = ""
    # The processors that the rank may use, as a hexadecimal mask.
    processors: str = "1"
    versions: dict[str, str] = field(default_factory=dict)

    launcher: str | None = None
    tasks: int = 1
    batch_job: str | None = None

    # By variable, as parsed; empty if one is bad.
    settings: dict[str, str] = field(default_factory=dict)
    bad_setting: str | None = None
    unknown_variables: list[str] = field(default_factory=list)

    vendor: str | None = None
    mpi_version: str | None = None
    mpi_library: str | None = None
    # The MPI wheels that are installed, and the one that the loaded library came in.
    wheels: list[str] = field(default_factory=list)
    loaded_wheel: str | None = None
    # The mpiexec beside the loaded library, the one on the PATH if that is another, and an MPI that is not a wheel.
    own_mpiexec: str | None = None
    other_mpiexec: str | None = None
    site_mpi: str | None = None
    mpi_problem: str | None = None
    world_size: int | None = None
    thread_level: str | None = None

    ucc: str | None = None
    ucc_problem: str | None = None
    # Whether there is a libucc, usable or not, or the environment names one.
    expects_ucc: bool = False

    gpu: str | None = None
    gpu_count: int = 0
    gpu_problem: str | None = None
    # Whether the host has a GPU, usable or not, or the environment speaks of one.
    expects_gpu: bool = False
    # "yes", "no", or "unknown" if this MPI has no sure way to say.
    cuda_aware: str | None = None
    # Whether MPI took a device pointer, or None if none could be given to it; and what happened.
    takes_pointer: bool | None = None
    pointer_outcome: str | None = None

    folder: str | None = None
    folder_problem: str | None = None
    # Whether this rank sees the file of the first rank that could write one.
    sees_first_record: bool | None = None

    collective: str | None = None
    collective_problem: str | None = None
    # What the libraries wrote to the rank's stdout and stderr.
    output: str = ""

    @property
    def job_size(self) -> int:
        return max(self.tasks, self.world_size or 1)


@dataclass
class Mishap:
    """Why an examination stopped in its step: "stuck", "crashed", "raised", or "ended" by a signal from outside."""

    kind: str
    detail: str


@dataclass
class Examination:
    """What one rank knows so far."""

    own: Facts
    step: str = SETTINGS
    # On rank 0, once the ranks have met: the facts of all, and the ranks that have since failed to answer.
    everyone: list[Facts] = field(default_factory=list)
    silent: list[int] = field(default_factory=list)
    mishap: Mishap | None = None
    # On the other ranks: the job's exit status, once rank 0 has given it. The report is then rank 0's to print.
    status: int | None = None
    # The folders that were made for the trial, innermost first.
    made: list[str] = field(default_factory=list)

    @property
    def ranks(self) -> list[Facts]:
        return self.everyone or [self.own]
