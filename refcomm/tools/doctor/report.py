"""The report's text: what was found, then each finding with its fix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from refcomm.analysis.wording import clip, plural, printable
from refcomm.ranks import name_ranks
from refcomm.tools.doctor.facts import Examination, Facts
from refcomm.tools.doctor.judgement import PROBLEM, judge, ranks_by, sides

_HOSTS_NAMED = 4


def report(state: Examination) -> str:
    ranks, findings = state.ranks, judge(state)

    def row(key: Callable[[Facts], str | None]) -> str:
        found = ranks_by(ranks, key)
        return next(iter(found)) if list(map(len, found.values())) == [len(ranks)] else sides(found)

    rows = {
        "MPI": row(lambda one: one.vendor and f"{one.vendor} {one.mpi_version}"),
        "library": row(_library),
        "threads": row(lambda one: one.thread_level and f"THREAD_{one.thread_level}"),
        "launcher": _launcher(state.own),
        "hosts": _hosts(ranks),
        "versions": row(lambda one: ", ".join(map(" ".join, one.versions.items()))),
        "UCC": row(lambda one: one.ucc or (one.ucc_problem and "none")),
        "CUDA-aware": row(lambda one: one.cuda_aware),
        "GPU": row(
            lambda one: f"device {one.gpu} ({one.gpu_count} visible)" if one.gpu else one.gpu_problem and "none"
        ),
        "GPU to MPI": row(lambda one: one.pointer_outcome),
        "records": _records(ranks, row(lambda one: one.folder)),
        "collective": row(
            lambda one: "failed" if one.collective_problem else one.collective and f"{one.collective}: ok"
        )
        or "not completed",
    }
    partial = not state.everyone and state.own.job_size > 1
    lines = ["refcomm doctor" + (f", as rank {state.own.rank} alone sees it" if partial else "")]
    lines += [f"  {name:<11} {text}" for name, text in rows.items() if text]
    for finding in findings:
        lines += [f"{finding.severity}: {finding.text}", *(f"  | {line}" for line in finding.quote)]
        lines.append(f"  fix: {finding.fix}")
    problems = sum(finding.severity == PROBLEM for finding in findings)
    lines.append(f"{plural(problems, 'problem')} found." if problems else "No problem found.")
    return printable("\n".join(lines))


def _library(facts: Facts) -> str | None:
    wheel = f" (the {facts.loaded_wheel} wheel)" if facts.loaded_wheel else ""
    return facts.mpi_library and facts.mpi_library + wheel


def _launcher(facts: Facts) -> str:
    name = facts.launcher or ("none" if (facts.world_size or 1) == 1 else "not known")
    tasks = f", {plural(facts.tasks, 'task')}" if facts.launcher and facts.tasks != facts.world_size else ""
    size = f", world size {facts.world_size}" if facts.world_size else ""
    return name + (f", in {facts.batch_job}" if facts.batch_job else "") + tasks + size


def _hosts(ranks: list[Facts]) -> str:
    hosts = ranks_by(ranks, lambda one: one.host)
    if len(hosts) <= _HOSTS_NAMED:
        return "; ".join(f"{host}: {name_ranks(having)}" for host, having in hosts.items())
    parts = []
    for size, _ in Counter(map(len, hosts.values())).most_common(_HOSTS_NAMED):
        names = [host for host, having in hosts.items() if len(having) == size]
        parts.append(f"{len(names)} with {plural(size, 'rank')} ({clip(', '.join(names), 40)})")
    return f"{len(hosts)} hosts: {'; '.join(parts)}"


def _records(ranks: list[Facts], folders: str) -> str:
    seen = [one.sees_first_record for one in ranks]
    if any(one.folder_problem for one in ranks):
        return f"{folders}: not writable"
    if None in seen:
        return folders
    return f"{folders}: writable" + ("" if len(seen) == 1 else ", shared" if all(seen) else ", not shared")
