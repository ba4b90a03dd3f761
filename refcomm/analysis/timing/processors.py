"""What the lack of a processor has cost each rank, and whether the job's own ranks took it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from refcomm.analysis import wording
from refcomm.analysis.timing.cause import Cause
from refcomm.analysis.timing.profile import Profile
from refcomm.ranks import name_ranks, unfold
from refcomm.records import usage
from refcomm.records.totals import INSIDE, Column

# Samples that cover less of the run than this say too little about it.
_LEAST_COVERED = 0.25


@dataclass
class Scheduling:
    """Seconds of the profile's stretch, for each rank. All are 0 where they are not known."""

    # The processor time of all threads, and of the main one.
    processor: Column
    main: Column
    # The main thread was ready and had no processor.
    delay: Column
    # Between calls it was running or ready for at least this long, if its waits spin, and at most, if they sleep.
    computing: Column
    computing_at_most: Column

    @property
    def slowdown(self) -> Column:
        """How many times as long a piece of work took as it would with a processor of its own."""
        return np.asarray(1 + self.delay / np.maximum(self.main, 1e-9))

    @property
    def lost(self) -> Column:
        """The least that the delay between calls was."""
        return np.asarray(self.computing * (1 - 1 / self.slowdown))

    @property
    def lost_at_most(self) -> Column:
        return np.asarray(self.computing_at_most * (1 - 1 / self.slowdown))


def find_scheduling(profile: Profile) -> Scheduling:
    rates = np.zeros((len(profile.lead), 3))
    for rank, record in profile.timing.table.run.records.items():
        samples = usage.unpack(record.usage.get("samples", ""))
        within = [sample for sample in samples if profile.start <= sample.time / 1e9 <= profile.end]
        if within and (elapsed := within[-1].time - within[0].time) > 1e9 * _LEAST_COVERED * profile.span:
            first, last = ((one.processor, one.main, one.delay) for one in (within[0], within[-1]))
            rates[rank] = np.subtract(last, first) / elapsed
    processor, main, delay = rates.T * profile.span
    inside = profile.per_rank(profile.values[INSIDE])
    return Scheduling(processor, main, delay, *(np.clip(main + delay - spun, 0, profile.busy) for spun in (inside, 0)))


def find_sharing(profile: Profile, scheduling: Scheduling, least: float) -> Cause | None:
    """Ranks whose threads together want more processors than they may use. Other programs' load does not count."""
    hosts: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, record in profile.timing.table.run.records.items():
        if allowed := record.usage.get("processors"):
            hosts[str(record.identity.get("host"))][allowed].append(rank)
    wanted = scheduling.processor * scheduling.slowdown / profile.span
    # Another rank can delay one only while that computes.
    exposed = np.minimum(scheduling.computing, scheduling.main)
    crowds = []
    for host, bindings in hosts.items():
        sets = {allowed: set(unfold(allowed)) for allowed in bindings}
        for allowed, processors in sets.items():
            ranks = sorted(rank for own, some in bindings.items() if sets[own] <= processors for rank in some)
            excess = wanted[ranks].sum() / len(processors) - 1
            cost = float(np.minimum(scheduling.delay[ranks], exposed[ranks] * excess).max())
            if len(ranks) > 1 and cost >= least:
                crowds.append((cost, ranks, host, allowed, len(processors)))
    if not crowds:
        return None
    cost, ranks, host, allowed, count = max(crowds)
    everyone = sorted({rank for crowd in crowds for rank in crowd[1]})
    evidence = (
        f"{name_ranks(ranks)} ({wording.clip(host, 60)}) may use only processor{'s' * (count > 1)} "
        f"{wording.clip(allowed, 40)}, would keep {wanted[ranks].sum():.1f} busy, and were ready but not running for "
        f"{scheduling.delay[ranks].mean() / profile.span:.0%} of the time"
    )
    advice = (
        "give each rank a core of its own (--bind-to core, or srun --cpus-per-task), start fewer ranks on a host, "
        "or lower OMP_NUM_THREADS."
    )
    return Cause("shared_processor", cost, everyone, f"Shared processors: {name_ranks(everyone)}.", [evidence], advice)
