"""The comparison at the job's end, which finds the mismatches that MPI let pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import cycle, product
from typing import Any, NamedTuple

from mpi4py import MPI

from refcomm.analysis import agreement, transfers
from refcomm.analysis.finding import Finding
from refcomm.analysis.lines import parting
from refcomm.integrations.mpi4py import layouts
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.history import PAGE, Flow, Page, unpack
from refcomm.ranks import name_ranks
from refcomm.records.frames import place, without_library
from refcomm.records.lines import unpack as unpack_lines

_PAGES_AT_ONCE = 8
_SILENT = "\n  it completed without an error, so its results may be wrong"
# A rank, its line, and the layout of its buffer.
_Buffer = tuple[int, str, layouts.Layout | None]


class _Summary(NamedTuple):
    calls: int
    last_meeting: int
    is_uncertain: bool
    pages: list[Page]
    lines: list[Any]


class Audit:
    """Every rank runs it. The first member of each group compares its collectives, and each receiver its messages."""

    def __init__(self, comm: MPI.Intracomm, groups: dict[str, Communicator], all_finished: bool) -> None:
        self._comm = comm
        self._rank = comm.Get_rank()
        self._groups = groups
        self._all_finished = all_finished
        self.findings: list[Finding] = []
        self.warnings: list[str] = []
        # Last collectives that only some ranks have made.
        self.unanswered: list[str] = []
        self.misuses: list[Finding] = []

    def run(self) -> None:
        self._compare_collectives()
        self._compare_messages()

    def _exchange(self, outgoing: dict[int, list[Any]]) -> Iterator[tuple[int, Any]]:
        arrived = self._comm.alltoall([outgoing.get(rank, []) for rank in range(self._comm.Get_size())])
        return ((sender, item) for sender, items in enumerate(arrived) for item in items)

    def _compare_collectives(self) -> None:
        outgoing = defaultdict(list)
        for name, group in self._groups.items():
            history = group.history
            lines = group.counters.lines.pages(group.counters.collectives)
            summary = _Summary(history.calls, history.last_meeting, group.is_uncertain, history.pages, lines)
            outgoing[group.counters.ranks[0]].append((name, summary))
        summaries: dict[str, dict[int, _Summary]] = defaultdict(dict)
        for sender, (name, summary) in self._exchange(outgoing):
            summaries[name][sender] = summary
        suspects = [(name, page) for name, views in summaries.items() for page in self._suspect_pages(name, views)]

        while any(self._comm.allgather(bool(suspects))):
            batch, suspects = suspects[:_PAGES_AT_ONCE], suspects[_PAGES_AT_ONCE:]
            texts = self._fetch(batch)
            settled: set[str] = set()
            for name, page in batch:
                # After one mismatch the group is out of step, and the rest are echoes.
                if name not in settled and self._compare_page(name, page, texts[name, page], summaries[name]):
                    settled.add(name)
            suspects = [suspect for suspect in suspects if suspect[0] not in settled and len(self.findings) < 3]

    def _suspect_pages(self, name: str, views: dict[int, _Summary]) -> Iterator[int]:
        group = self._groups.get(name)
        if not group or len(views) < len(group.counters.ranks) or any(view.is_uncertain for view in views.values()):
            return
        fewest = min(view.calls for view in views.values())
        if self._all_finished and any(view.last_meeting > fewest for view in views.values()):
            behind = [rank for rank, view in views.items() if view.calls == fewest]
            self.warnings.append(
                f"the collectives on {group.counters.about} were not compared, because {name_ranks(behind)} "
                "took part in some through MPI that refcomm cannot see."
            )
            return
        for index in range(max(len(view.pages) for view in views.values())):
            pages = [view.pages[index] for view in views.values() if index < len(view.pages)]
            if len(pages) < len(views):
                yield index
                return
            if len({page.digest for page in pages}) > 1 or sum(page.balance for page in pages) % agreement.MODULUS:
                yield index

    def _fetch(self, batch: list[tuple[str, int]]) -> dict[tuple[str, int], dict[int, bytes | None]]:
        questions, answers = defaultdict(list), defaultdict(list)
        for name, page in batch:
            for rank in self._groups[name].counters.ranks:
                questions[rank].append((name, page))
        for asker, (name, page) in self._exchange(questions):
            kept = self._groups[name].history.texts
            answers[asker].append((name, page, kept[page] if page < len(kept) else b""))
        texts: dict[tuple[str, int], dict[int, bytes | None]] = defaultdict(dict)
        for sender, (name, page, text) in self._exchange(answers):
            texts[name, page][sender] = text
        return texts

    def _compare_page(self, name: str, page: int, texts: dict[int, bytes | None], views: dict[int, _Summary]) -> bool:
        """Whether anything was found."""
        counters, first = self._groups[name].counters, self._groups[name].history.forgotten + page * PAGE + 1
        if None in texts.values():
            if len({view.calls for view in views.values()}) > 1 or any(v.pages[page].lenient for v in views.values()):
                return False
            last = min(first + PAGE - 1, views[self._rank].calls)
            message = f"mismatch among collectives #{first} to #{last} on {counters.about}; --check will name the call."
            self.findings.append(Finding("mismatch", [], message + _SILENT, group=name))
            return True
        calls = {rank: unpack(text) if text else [] for rank, text in texts.items()}
        compared = set()
        for offset, row in enumerate(zip(*calls.values(), strict=False)):
            if (key := tuple(map(id, row))) in compared:
                continue
            compared.add(key)
            sides = dict(zip(calls, row, strict=True))
            if finding := agreement.compare(sides, counters.ranks, name, counters.about, first + offset):
                finding.message += _parting(views) + _SILENT * self._all_finished
                self.findings.append(finding)
                return True
            # Ranks with the same layouts stand for each other.
            kinds = {side.spec.layouts: (rank, place(side.site)) for rank, side in sides.items()}
            for (sent, source), (received, target) in product(kinds.items(), repeat=2):
                if source != target:
                    self._compare_layouts(name, (*source, sent[0]), (*target, received[1]))
        common = min(map(len, calls.values()))
        ahead = [rank for rank, sides in calls.items() if len(sides) > common]
        if ahead and self._all_finished:
            extra = calls[ahead[0]][common]
            self.unanswered.append(
                f"{name_ranks(ahead)} made {extra.spec.op} #{first + common} on {counters.about} at "
                f"{place(extra.site)}, and {name_ranks([rank for rank in calls if rank not in ahead])} never did."
                + _parting(views)
            )
        return bool(ahead)

    def _compare_layouts(self, group: str, sent: _Buffer, received: _Buffer, are_whole: bool = False) -> None:
        if layouts.clash(sent[2], received[2], are_whole):
            message = (
                f"rank {sent[0]} sent {layouts.layout_text(sent[2])} at {sent[1]}, and rank {received[0]} received it "
                f"in {layouts.layout_text(received[2])} at {received[1]}, {layouts.ADVICE}."
            )
            culprits = [rank for rank, _, layout in (sent, received) if layout and layout[0] == "F"]
            where = {str(rank): without_library(line) for rank, line, _ in (sent, received)}
            self.misuses.append(Finding("misuse", culprits, message, group=group, where=where, differs="order"))

    def _compare_messages(self) -> None:
        outgoing = defaultdict(list)
        for name, group in self._groups.items():
            for (rank, tag), flow in group.outbound.items():
                if set(flow.totals) != {transfers.RAW}:
                    outgoing[group.peers[rank]].append((name, tag, flow))
        for sender, (name, tag, sent) in self._exchange(outgoing):
            known = self._groups.get(name)
            received = known and known.inbound.get((known.peers.index(sender), tag))
            for one, other in _paired_runs(sent, received) if received else ():
                self._compare_layouts(name, (sender, one[1], one[2]), (self._rank, other[1], other[2]), are_whole=True)
            if known and received and (clash := _clash(sent, received)):
                (sent_type, sent_at), (received_type, received_at) = clash
                message = (
                    f"mismatch in dtype in a message with tag {tag} on {known.counters.about}.\n"
                    f"  rank {sender} sent {sent_type} at {sent_at}\n"
                    f"  rank {self._rank} received it as {received_type} at {received_at}{_SILENT}"
                )
                where = {str(self._rank): without_library(received_at), str(sender): without_library(sent_at)}
                self.findings.append(Finding("mismatch", [sender], message, [], name, None, "recv", where, "dtype"))


def _parting(views: dict[int, _Summary]) -> str:
    return parting({rank: unpack_lines(view.lines) for rank, view in views.items()})


def _paired_runs(sent: Flow, received: Flow) -> Iterator[tuple[Any, Any]]:
    """The type, line and layout of sends, each with those of the receives that took them, as far as that is known."""
    if sent.in_order and received.in_order and sent.since == received.since:
        limit = min(sent.known_until, received.known_until)
        # A flow begins anew after each comparison, and a message may have been under way then.
        start = max(sent.runs[0][0], received.runs[0][0])
        for number in sorted({run[0] for run in (*sent.runs, *received.runs) if start <= run[0] <= limit}):
            one, other = ([run for run in flow.runs if run[0] <= number][-1][1:] for flow in (sent, received))
            yield one, other


def _clash(sent: Flow, received: Flow) -> tuple[tuple[str, str], tuple[str, str]] | None:
    """The type and line of a send and of a receive that took its message as another type."""
    if received.since > sent.since:
        # Some of the messages came from code that is not tracked.
        return None
    for one, other in _paired_runs(sent, received):
        if _conflict(one[0], other[0]):
            return one[:2], other[:2]
    # In whatever order they were matched, there must have been enough messages of each type that was received.
    for dtype, count in received.totals.items():
        others = Counter({kind: total for kind, total in sent.totals.items() if _conflict(kind, dtype)})
        if count > sent.since - others.total():
            kind = max(others, key=lambda kind: others[kind] - received.totals.get(kind, 0))
            return (kind, sent.places[kind]), (dtype, received.places[dtype])
    return None


def _conflict(sent: str, received: str) -> bool:
    if transfers.RAW in (sent, received):
        return False
    one, other = (transfers.basic_types(name) for name in (sent, received))
    # A receive may be longer than its message, so a mixed type may be filled only in part.
    return any(mine != theirs for mine, theirs in zip(one, cycle(other)))
