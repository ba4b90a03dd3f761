"""From facts to findings: what would break a job, what is only advice, and the fix for each. Needs no MPI."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import TypeVar

from refcomm.analysis.wording import clip
from refcomm.config import Settings, must_agree
from refcomm.ranks import name_ranks
from refcomm.tools.doctor import facts as steps
from refcomm.tools.doctor.facts import Examination, Facts

T = TypeVar("T")

PROBLEM, ADVICE = "problem", "advice"
_SIDES_SHOWN = 4
_OUTPUT_LINES = 8
# init_process_group refuses a difference in these.
_MUST_AGREE = ("refcomm", *must_agree(Settings()))
_SAME_ENVIRONMENT = "give all ranks one environment: use `srun --export=ALL`, or Open MPI's `mpirun -x NAME`"
_TRY_MPI_ALONE = "try MPI without refcomm, as in `mpiexec -n 2 python -m mpi4py.bench ringtest`"
_USE_AN_AWARE_MPI = (
    "use an MPI that was built with CUDA (conda's Open MPI: OMPI_MCA_opal_cuda_support=true; Cray: "
    "MPICH_GPU_SUPPORT_ENABLED=1)"
)
_FIX_BY_STEP = {
    steps.SETTINGS: "start from a folder that exists, and check the REFCOMM_* variables",
    steps.POINTER: "check the GPU with `nvidia-smi`, and that TMPDIR is a folder that can be written",
    steps.GPU: "check the GPU with `nvidia-smi`, and that CuPy is the build for its CUDA",
    steps.LOAD: "check that mpi4py suits this MPI with `python -m mpi4py --mpi-lib-version`, and reinstall it if not",
    steps.UCC: "use a UCC that was built with this MPI's UCX, and set REFCOMM_UCC_LIBRARY to its libucc.so",
    steps.RECORDS: "set REFCOMM_DIR to a folder on a filesystem that responds",
}


@dataclass(frozen=True)
class Remark:
    severity: str
    text: str
    fix: str
    # Lines that a library printed.
    quote: tuple[str, ...] = ()


def judge(state: Examination) -> list[Remark]:
    """Problems come first."""
    checks = (_mpi, _settings, _differences, _ucc, _records, _collective, _installation, _placement, _gpus, _pointers)
    findings = [*_interruption(state), *(finding for check in checks for finding in check(state.ranks))]
    if not any(finding.severity == PROBLEM for finding in findings):
        findings += _output(state.ranks)
    return sorted(findings, key=lambda finding: finding.severity != PROBLEM)


def exit_status(state: Examination) -> int:
    return int(any(finding.severity == PROBLEM for finding in judge(state)))


def may_run_collective(state: Examination) -> bool:
    """Not if `init_process_group` or the call is known to fail, which would only say the same again."""
    findings = (finding for check in (_settings, _differences, _ucc, _pointers) for finding in check(state.ranks))
    return not any(finding.severity == PROBLEM for finding in findings)


def ranks_by(ranks: Iterable[Facts], key: Callable[[Facts], T | None]) -> dict[T, list[int]]:
    """The ranks that have each value, leaving out those that have none."""
    found = defaultdict(list)
    for one in ranks:
        if (value := key(one)) is not None:
            found[value].append(one.rank)
    return found


def sides(found: dict[str, list[int]]) -> str:
    ordered = sorted(found.items(), key=lambda item: -len(item[1]))
    shown = [f"{value} on {name_ranks(ranks)}" for value, ranks in ordered[:_SIDES_SHOWN]]
    return "; ".join(shown + [f"and {len(found) - _SIDES_SHOWN} more"] * (len(found) > _SIDES_SHOWN))


def _alike(ranks: list[Facts], key: Callable[[Facts], str | None]) -> Iterator[tuple[str, str]]:
    """Each distinct text, and who has it. Texts that hold a rank's own path could be thousands."""
    found = list(ranks_by(ranks, key).items())
    for index, (text, having) in enumerate(found[:_SIDES_SHOWN], 1):
        rest = [rank for _, others in found[index:] for rank in others] if index == _SIDES_SHOWN else []
        yield text, name_ranks(having) + (f" (and likewise {name_ranks(rest)})" if rest else "")


def _quote(output: str) -> tuple[str, ...]:
    lines = [clip(line.strip()) for line in output.splitlines() if line.strip("-=* \t")]
    # The records that a verdict points to are removed.
    return tuple(line for line in lines[:_OUTPUT_LINES] if not line.startswith("records: "))


def _interruption(state: Examination) -> Iterator[Remark]:
    own, step, mishap = state.own, state.step, state.mishap
    if state.silent:
        hosts = sorted({one.host for one in state.everyone if one.rank in state.silent})
        where = f" ({clip(', '.join(hosts), 80)})" if hosts else ""
        fix = "see whether the host is up and reachable, and leave it out of the job if not; if it is only slow, raise"
        yield Remark(PROBLEM, f"{name_ranks(state.silent)}{where} started MPI, then did not answer", f"{fix} --timeout")
    if mishap is None:
        return
    who = f"rank {own.rank} ({own.host})"
    fix = _FIX_BY_STEP.get(step, f"{_TRY_MPI_ALONE}; if that fails too, the fault is in MPI or the network")
    if mishap.kind == "ended":
        text = f"{who} got {mishap.detail} while {step}"
        fix = (
            "if another rank has failed, its report or the launcher's message says why; otherwise run the doctor again"
        )
    elif mishap.kind == "stuck":
        text = f"{who} was stuck for {mishap.detail} while {step}"
        if step == steps.INIT:
            fix = f"see that every rank runs this command and the hosts can reach each other, and {_launch_fix(own)}"
        elif step == steps.MEET and own.rank:
            text = f"rank 0 has not answered {who} for {mishap.detail}"
        fix += "; if it is only slow, raise --timeout"
    else:
        text = f"{who} {'crashed' if mishap.kind == 'crashed' else 'failed'} while {step} ({mishap.detail})"
        if step == steps.INIT:
            fix = f"{_launch_fix(own)}; check MPI's own variables (OMPI_MCA_*, UCX_*, FI_*)"
            if "Open MPI" in (own.launcher or "") and own.vendor != "Open MPI":
                text, fix = f"{text}: the launcher is Open MPI's, but the library is {own.vendor}", _launch_fix(own)
    yield Remark(PROBLEM, text, fix, _quote(own.output))


def _launch_fix(facts: Facts) -> str:
    srun = f"`srun --mpi={'pmix' if facts.vendor == 'Open MPI' else 'pmi2'}`"
    return f"launch with {facts.vendor}'s own {facts.own_mpiexec or 'mpiexec'}, or with {srun}"


def _mpi(ranks: list[Facts]) -> Iterator[Remark]:
    for one in ranks:
        if one.mpi_problem:
            text, _, rest = one.mpi_problem.partition("\n")
            fix = " ".join(rest.split()).removeprefix("Likely cause: ") + (
                f" That is {one.own_mpiexec}." if "mpirun" in rest and one.own_mpiexec else ""
            )
            who = f"rank {one.rank} ({one.host}): " if one.tasks > 1 and one.vendor is None else ""
            yield Remark(PROBLEM, who + text, fix)
    for level, who in _alike(ranks, lambda one: one.thread_level if one.thread_level != "MULTIPLE" else None):
        yield Remark(
            ADVICE,
            f"MPI gives {who} THREAD_{level}, so async calls and hang reports advance only inside refcomm's calls",
            "unset MPI4PY_RC_THREAD_LEVEL and MPI4PY_RC_THREADS, or use an MPI that was built with THREAD_MULTIPLE",
        )


def _settings(ranks: list[Facts]) -> Iterator[Remark]:
    for text, who in _alike(ranks, lambda one: one.bad_setting):
        yield Remark(PROBLEM, f"{who}: {text}", f"correct {text.partition(':')[0]}, or unset it")
    for names, who in _alike(ranks, lambda one: ", ".join(one.unknown_variables) or None):
        yield Remark(
            ADVICE, f"{who}: refcomm does not read {names}", "check the spelling against docs/reference/settings.md"
        )


def _differences(ranks: list[Facts]) -> Iterator[Remark]:
    found: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for one in ranks:
        libraries = {"MPI": f"{one.vendor} {one.mpi_version}"} | ({"UCC": one.ucc.partition(",")[0]} if one.ucc else {})
        for name, value in (one.versions | libraries | one.settings).items():
            found[name][value].append(one.rank)
    for name, values in found.items():
        if len(values) > 1:
            same_python = "start one Python on all hosts, by its full path, with the same modules loaded"
            yield Remark(
                PROBLEM if name in (*_MUST_AGREE, "MPI") else ADVICE,
                f"{name} differs between ranks: {sides(values)}",
                _SAME_ENVIRONMENT if name.startswith("REFCOMM_") else same_python,
            )


def _ucc(ranks: list[Facts]) -> Iterator[Remark]:
    needed = any("ucc" in one.settings.get("REFCOMM_BACKEND", "") for one in ranks)
    for text, who in _alike(ranks, lambda one: one.ucc_problem):
        why, _, fix = text.rpartition("; ")
        if needed:
            yield Remark(
                PROBLEM, f"REFCOMM_BACKEND asks for UCC, but on {who} {why}", f"{fix}; or unset REFCOMM_BACKEND"
            )
        elif any(one.ucc or one.expects_ucc for one in ranks):
            yield Remark(ADVICE, f"no UCC on {who}: {why}", f"only for the ucc backend, {fix}")


def _records(ranks: list[Facts]) -> Iterator[Remark]:
    for text, who in _alike(ranks, lambda one: one.folder_problem):
        fix = "set REFCOMM_DIR to a folder that all ranks can write to, and that has room"
        yield Remark(PROBLEM, f"{who} {text}, so a failed job would leave nothing to analyze", fix)
    apart = [one.rank for one in ranks if one.sees_first_record is False]
    if not apart:
        return
    first = next(one for one in ranks if one.sees_first_record is not None)
    folders = ranks_by(ranks, lambda one: one.folder)
    loss = "so `refcomm analyze` would see only part of a run"
    if len(folders) > 1:
        fix = f"set REFCOMM_DIR to one absolute path, and {_SAME_ENVIRONMENT}"
        yield Remark(ADVICE, f"the records folder differs between ranks, {loss}: {sides(folders)}", fix)
    else:
        text = f"{name_ranks(apart)} cannot see what rank {first.rank} writes in {first.folder}, {loss}"
        yield Remark(ADVICE, text, "set REFCOMM_DIR to a folder on a filesystem that all hosts share")


def _collective(ranks: list[Facts]) -> Iterator[Remark]:
    for text, who in _alike(ranks, lambda one: one.collective_problem):
        first, _, rest = text.partition("\n")
        yield Remark(PROBLEM, f"the collective failed on {who}: {first}", _TRY_MPI_ALONE, _quote(rest))


def _installation(ranks: list[Facts]) -> Iterator[Remark]:
    for wheels, who in _alike(ranks, lambda one: " ".join(one.wheels) if len(one.wheels) > 1 else None):
        yield Remark(
            ADVICE,
            f"several MPI wheels ({wheels}) are installed for {who}, and they overwrite each other's files",
            f"`pip uninstall {wheels}`, then install one of them, or none on a cluster",
        )
    for site, who in _alike(ranks, lambda one: one.site_mpi):
        wheel = next(one.loaded_wheel for one in ranks if one.site_mpi == site)
        yield Remark(
            ADVICE,
            f"on {who} the {wheel} wheel shadows the site's MPI, {site}, and may not know its network or scheduler",
            f"`pip uninstall {wheel}`, so that mpi4py loads the site's",
        )
    first = ranks[0]
    # Under a launcher, the launch itself has shown whether it works.
    if first.other_mpiexec and first.launcher is None and (first.world_size or 1) == 1:
        text = f"the mpiexec on the PATH, {first.other_mpiexec}, is not that of the MPI in use"
        yield Remark(ADVICE, text, f"launch with {first.own_mpiexec}")


def _placement(ranks: list[Facts]) -> Iterator[Remark]:
    first = ranks[0]
    if first.batch_job and first.launcher is None and first.world_size == 1:
        text = f"this is one process in {first.batch_job}, so the job's other ranks and hosts were not examined"
        yield Remark(ADVICE, text, "start the doctor with the launcher and options that start the program")
    masks = defaultdict(list)
    for one in ranks:
        masks[one.host].append(int(one.processors, 16))
    usable = {host: reduce(or_, own).bit_count() for host, own in masks.items()}
    if full := [host for host, own in masks.items() if len(own) > usable[host]]:
        host, more = full[0], len(full) - 1
        others = f", and {more} more {'host is' if more == 1 else 'hosts are'} as full" if more else ""
        yield Remark(
            ADVICE,
            f"more ranks than cores: {len(masks[host])} ranks share {usable[host]} on {host}{others}, which is slow",
            f"start at most {usable[host]} on a host, or give them more cores (the allocation, --bind-to, --cpu-bind)",
        )


def _gpus(ranks: list[Facts]) -> Iterator[Remark]:
    if not any(one.gpu or one.expects_gpu for one in ranks):
        return
    for text, who in _alike(ranks, lambda one: one.gpu_problem):
        why, _, fix = text.rpartition("; ")
        yield Remark(ADVICE, f"no GPU on {who}: {why}", f"only for GPU arrays, {fix}")
    with_gpu = [one for one in ranks if one.gpu is not None]
    users = Counter((one.host, one.gpu) for one in with_gpu)
    if sharing := [one.rank for one in with_gpu if users[one.host, one.gpu] > 1]:
        yield Remark(
            ADVICE,
            f"select_gpu() gives {name_ranks(sharing)} the same device number as another rank of their host",
            "start one rank for each GPU, and check CUDA_VISIBLE_DEVICES; but all is well if the scheduler hides the "
            "other ranks' GPUs, as `srun --gpus-per-task` can",
        )


def _pointers(ranks: list[Facts]) -> Iterator[Remark]:
    """What MPI says of itself and what it did with a device pointer, against what refcomm will give it."""
    on_mpi = [one for one in ranks if one.gpu and "cuda:mpi" in one.settings.get("REFCOMM_BACKEND", "")]
    found = ranks_by(
        on_mpi,
        lambda one: (one.settings["REFCOMM_GPU_TRANSFER"], one.cuda_aware, one.takes_pointer, one.pointer_outcome),
    )
    for (mode, says, works, outcome), having in found.items():
        who, trial = name_ranks(having), f"a message from GPU memory {outcome}"
        if mode == "staged" or says is None:
            continue
        if (mode, says) == ("direct", "no"):
            text = f"REFCOMM_GPU_TRANSFER=direct, but MPI is not CUDA-aware on {who}"
            yield Remark(PROBLEM, text, f"unset the variable, or {_USE_AN_AWARE_MPI}")
        elif mode == "direct" or says == "yes":
            if works is False:
                why = "REFCOMM_GPU_TRANSFER=direct" if mode == "direct" else "MPI says that it is CUDA-aware"
                fix = f"set REFCOMM_GPU_TRANSFER=staged, or {_USE_AN_AWARE_MPI}"
                yield Remark(PROBLEM, f"{why}, but on {who} {trial}", fix)
        elif says == "unknown" and works:
            text = f"MPI cannot say whether it is CUDA-aware on {who}, so GPU arrays go through the host; but {trial}"
            yield Remark(ADVICE, text, "set REFCOMM_GPU_TRANSFER=direct, and run the doctor again on several ranks")
        else:
            text = f"MPI does not say that it is CUDA-aware on {who}, so GPU arrays go through the host"
            yield Remark(ADVICE, text, _USE_AN_AWARE_MPI)


def _output(ranks: list[Facts]) -> Iterator[Remark]:
    # refcomm's own warnings come last, and say what the other checks do.
    noisy = {one.rank: quote for one in ranks if (quote := _quote(one.output.partition("refcomm: ")[0]))}
    if noisy:
        text = f"a library printed something on {name_ranks(noisy)}"
        yield Remark(ADVICE, text, "see whether it matters, since each job will print it", noisy[min(noisy)])
