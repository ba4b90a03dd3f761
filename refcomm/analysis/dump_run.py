"""Turns PyTorch's dumps into a Run, claiming no more than they show."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import numpy as np

from refcomm.analysis import agreement
from refcomm.analysis.dump_groups import DumpGroup, Rows, close_earlier, find_groups, world_size
from refcomm.analysis.dump_status import count_from_status, has_lost_open_calls, name_counters
from refcomm.analysis.graph import WaitGraph
from refcomm.analysis.queues import needs_every_rank
from refcomm.analysis.stalls import STALL_AGE
from refcomm.ranks import name_ranks
from refcomm.records import layout
from refcomm.records.dump_entries import COMPLETED, GIVEN_UP, OPEN, Catalogue, Table
from refcomm.records.dump_folder import Dumps
from refcomm.records.model import Gaps, GroupRecord, Record, RecordedCall, Run

_NO_PEER = -2


def to_run(dumps: Dumps) -> Run:
    tables, catalogue = dumps.tables, dumps.catalogue
    gaps = Gaps({rank: f"the dump of rank {rank} cannot be read" for rank in dumps.damaged})
    run = Run(world_size(tables), {}, notes=list(dumps.notes), gaps=gaps)
    for rank, table in tables.items():
        # Each rank's clock is its own, so its last entry is the only moment at which it is known to have lived.
        identity = {"rank": rank, "world_size": run.world_size, "host": "", "start_time": 0}
        run.records[rank] = Record(identity, heartbeat=int(table.rows["created"].max(initial=0)))
        at_least = sum(queued for queued, _ in table.status.values())
        run.records[rank].calls_made = int(table.rows["serial"].max(initial=0)) or at_least
    counted = not any(table.wrapped for table in tables.values())
    # Libraries of one job agree by construction, and refcomm's messages are always MPI's.
    prints = np.array(
        [agreement.fingerprint(vars(d.spec) | {"backend": None}) for d in catalogue.descriptions], np.int64
    )
    for table in tables.values():
        table.rows["fingerprint"] = prints[table.rows["spec"]]

    _doubt_whole_dumps(run, gaps, tables)
    name_counters(tables)
    groups = find_groups(tables, catalogue, run.world_size)
    names = [group.name for group in groups]
    is_quiet = _has_only_last_calls_open(groups)
    parts: dict[int, list[Rows]] = defaultdict(list)
    for pg_id, group in enumerate(groups):
        if group.flaw:
            _set_aside(run, gaps, group)
            continue
        if not counted:
            _count_served_messages(run, tables, group)
        for rank, rows in group.rows.items():
            rows["pg_id"] = pg_id
            if _backend(catalogue, rows) != "gloo":
                close_earlier(rows)
            _pair_messages(run.records[rank], gaps, catalogue, group, rows, counted)
            parts[rank].append(rows)
        count_from_status(group, tables, catalogue, gaps)
        _weigh_laggards(run, gaps, catalogue, group)
        _close_last(catalogue, group, is_quiet)
        for rank in run.records.keys() & group.ranks:
            timeout = float(group.rows[rank]["waited"].max(initial=0)) / 1e9 if rank in group.rows else 0.0
            run.records[rank].groups[group.name] = GroupRecord(
                group.name, group.desc, pg_id, group.ranks, timeout, collectives=group.counts.get(rank, 0)
            )
        if not group.listed:
            gaps.unlisted.append(group.name)
        group.rows.clear()

    for rank, record in run.records.items():
        rows = np.concatenate(parts.pop(rank, [record.entries]))
        record.entries, record.decode = rows[rows["serial"].argsort(kind="stable")], partial(_call, catalogue, names)
        _pick_calls(record, catalogue)
    _review_cycles(run, gaps, tables)
    _add_notes(run, gaps, catalogue, tables)
    return run


def _doubt_whole_dumps(run: Run, gaps: Gaps, tables: dict[int, Table]) -> None:
    # Any of them may be waiting for another.
    if len(lacking := [rank for rank in range(run.world_size) if rank not in tables]) > 1:
        gaps.doubts = dict.fromkeys(lacking, f"there is no dump of {name_ranks(lacking)}") | gaps.doubts
    # Such a rank seems to have completed what it has not, and to wait where it does not.
    if overrun := [rank for rank, table in tables.items() if has_lost_open_calls(table)]:
        why = f"the oldest open calls of {name_ranks(overrun)} are overwritten; raise TORCH_FR_BUFFER_SIZE"
        gaps.doubts |= {rank: why for rank, table in tables.items() if (table.rows["failed"] != COMPLETED).any()}


def _has_only_last_calls_open(groups: list[DumpGroup]) -> bool:
    """Whether no rank has two open calls, and no group has two different ones."""
    ranks: list[int] = []
    for group in groups:
        pending = {rank: rows["collective_seq"][rows["failed"] != COMPLETED] for rank, rows in group.rows.items()}
        numbers = [seq for seqs in pending.values() for seq in seqs.tolist()]
        if len(set(numbers)) > 1:
            return False
        ranks += [rank for rank, seqs in pending.items() for _ in seqs]
    return len(ranks) == len(set(ranks))


def _backend(catalogue: Catalogue, rows: Rows) -> object:
    return catalogue.descriptions[rows["spec"][-1]].spec.backend if len(rows) else None


def _set_aside(run: Run, gaps: Gaps, group: DumpGroup) -> None:
    run.notes.append(f"group {group.name} is left out: {group.flaw}")
    for rank, rows in group.rows.items():
        if (rows["failed"] != COMPLETED).any():
            why = f"has an unfinished call on group {group.name}, but {group.flaw}"
            gaps.doubts[rank] = f"rank {rank} {why}"
            gaps.loose_ends.setdefault(why, []).append(rank)


def _count_served_messages(run: Run, tables: dict[int, Table], group: DumpGroup) -> None:
    """In a group of two without batches, both ends of a message have the same number, though older entries are gone."""
    if len(group.ranks) != 2 or not all(rank in tables for rank in group.ranks):
        return
    if any((rows["op_id"] != rows["collective_seq"] + rows["p2p_seq"]).any() for rows in group.rows.values()):
        return
    pending = {
        rank: rows[(rows["kind"] != layout.COLLECTIVE) & (rows["failed"] != COMPLETED)]
        for rank, rows in group.rows.items()
    }
    for rank, peer in (group.ranks, group.ranks[::-1]):
        # A small send completes unreceived, so a peer that has simply stopped may be ahead too.
        if rank in pending and peer in pending and len(pending[peer]):
            kinds = pending[rank]["kind"][pending[rank]["p2p_seq"] < pending[peer]["p2p_seq"][0]]
            counts = int((kinds == layout.RECV).sum()), int((kinds == layout.SEND).sum())
            run.records[peer].channels[group.name, rank] = {0: counts}


def _pair_messages(
    record: Record, gaps: Gaps, catalogue: Catalogue, group: DumpGroup, rows: Rows, counted: bool
) -> None:
    """Fill in peers and count the channels. Once a ring has wrapped, only unfinished messages can be paired."""
    for index in np.flatnonzero(rows["kind"] != layout.COLLECTIVE).tolist():
        row = rows[index]
        description, is_open = catalogue.descriptions[row["spec"]], row["failed"] != COMPLETED
        peer = description.peer
        if description.group_peer is not None and group.listed and description.group_peer < len(group.ranks):
            peer = group.ranks[description.group_peer]
        if peer is None or not layout.ANY_SOURCE <= peer < record.identity["world_size"]:
            row["peer"] = _NO_PEER
            if is_open and record.rank not in gaps.doubts:
                why = "has an unfinished send or receive, whose peer is not on record"
                gaps.doubts[record.rank] = f"rank {record.rank} {why}"
                gaps.loose_ends.setdefault(why, []).append(record.rank)
            continue
        row["peer"], row["tag"] = peer, description.tag & 0x7FFFFFFF
        if peer != layout.ANY_SOURCE and (counted or is_open):
            tags = record.channels.setdefault((group.name, peer), {})
            sent, received = tags.get(description.tag, (0, 0))
            if description.kind == layout.SEND:
                row["pairing"] = sent = sent + 1
            tags[description.tag] = (sent, received + int(description.kind == layout.RECV and not is_open))


def _weigh_laggards(run: Run, gaps: Gaps, catalogue: Catalogue, group: DumpGroup) -> None:
    """Some ranks may have finished a collective that others have not entered. Either it failed, or a dump is older."""
    least = min(group.counts.values(), default=0)
    finished, hopeful = 0, []
    for rank, rows in group.rows.items():
        ahead = (rows["kind"] == layout.COLLECTIVE) & (rows["collective_seq"] > least) & (rows["failed"] == COMPLETED)
        at = [
            index
            for index in np.flatnonzero(ahead)[-8:].tolist()
            if needs_every_rank(catalogue.descriptions[rows["spec"][index]].spec.op)
        ]
        # In gloo's dumps a call that timed out looks finished. It would be the last that its rank made.
        if (
            len(at) == 1
            and _backend(catalogue, rows) == "gloo"
            and rows["serial"][at[0]] == run.records[rank].calls_made
        ):
            hopeful.append(rows[at[0]])
        elif at:
            finished = max(finished, int(rows["collective_seq"][at[-1]]))
    for row in hopeful if not finished else ():
        row["failed"] = GIVEN_UP
        note = "gloo does not record whether a call failed; one that a rank never entered is taken to have timed out"
        run.notes += [note] * (note not in run.notes)
    for rank, count in group.counts.items():
        if count < finished:
            gaps.doubts[rank] = group.older_dump_text(rank, finished)
    if behind := [rank for rank, count in group.counts.items() if count < max(group.counts.values())]:
        gaps.loose_ends[f"made fewer collectives on group {group.name} than others, yet nobody waits there"] = behind


def _close_last(catalogue: Catalogue, group: DumpGroup, is_quiet: bool) -> None:
    """PyTorch notes a call's end a moment after the program goes on, and the program may dump in that moment."""
    if len(group.counts) < len(group.ranks) or len(counts := set(group.counts.values())) != 1:
        return
    last = counts.pop()
    unfinished = {
        rank: rows[index]
        for rank, rows in group.rows.items()
        for index in np.flatnonzero((rows["collective_seq"] == last) & (rows["kind"] == layout.COLLECTIVE))
        if rows["failed"][index] != COMPLETED
    }

    def is_about_to_end(call: np.void) -> bool:
        # Where other calls are open too, a queued one is the sign of a GPU that has failed.
        return bool(call["failed"] == OPEN and (is_quiet or not catalogue.descriptions[call["spec"]].spec.queued))

    if len(unfinished) < len(group.ranks) and all(map(is_about_to_end, unfinished.values())):
        for call in unfinished.values():
            call["failed"] = COMPLETED


def _call(catalogue: Catalogue, names: list[str], row: np.void) -> RecordedCall:
    (serial, created, _, ended, _, collective_seq, p2p_seq, op_id, pairing, _, spec, site, peer, tag, pg_id, kind,
     _, state, _, _) = row.item()  # fmt: skip
    done = state == COMPLETED
    return RecordedCall(
        id=serial - 1,
        group=names[pg_id],
        kind=kind,
        mode=layout.UNWATCHED if done else layout.BLOCKED,
        state="completed" if done else "scheduled",
        collective_seq=collective_seq,
        p2p_seq=p2p_seq,
        op_id=op_id,
        peer=peer,
        tag=tag,
        pairing=pairing,
        wildcard=False,
        created=created,
        started=None,
        ended=max(created, ended) if done else None,
        # How long it took to be given up is not known, only that it counts as stalled.
        waited=created - int(1e9 * STALL_AGE) * (state == GIVEN_UP),
        spec=catalogue.descriptions[spec].spec,
        site=catalogue.sites[site],
    )


def _pick_calls(record: Record, catalogue: Catalogue) -> None:
    """The last call, the open ones that are queued or are messages, and each group's oldest open collective."""
    rows = record.entries
    is_open, is_collective = rows["failed"] != COMPLETED, rows["kind"] == layout.COLLECTIVE
    collectives = np.flatnonzero(is_open & is_collective)
    oldest = collectives[np.unique(rows["pg_id"][collectives], return_index=True)[1]]
    queued = [index for index in collectives if catalogue.descriptions[rows["spec"][index]].spec.queued]
    messages = np.flatnonzero(is_open & ~is_collective & (rows["peer"] != _NO_PEER))
    last = np.flatnonzero(~is_open & (rows["peer"] != _NO_PEER))[-1:]
    assert record.decode is not None
    record.calls = [record.decode(rows[index]) for index in sorted({*oldest, *queued, *messages, *last})]


def _review_cycles(run: Run, gaps: Gaps, tables: dict[int, Table]) -> None:
    """Dumps do not say whether a rank waits for a message. One that it merely started must not close a cycle."""
    pending = {rank: [call for call in record.calls if call.is_open] for rank, record in run.records.items()}
    if not any(call.spec.queued and call.kind != layout.COLLECTIVE for calls in pending.values() for call in calls):
        return
    while True:
        graph = WaitGraph(run, 0.0)
        fronts = {rank: graph.blocked[rank][0].calls[rank] for rank in graph.on_cycles(graph.waits)}
        fronts = {rank: call for rank, call in fronts.items() if call.kind != layout.COLLECTIVE}
        overtaken = {
            rank: calls
            for rank, front in fronts.items()
            if front.id + 1 < tables[rank].last_completed
            if (
                calls := [
                    c for c in pending[rank] if c.kind != layout.COLLECTIVE and c.id + 1 < tables[rank].last_completed
                ]
            )
        }
        if not overtaken:
            break
        for rank, calls in overtaken.items():
            gaps.loose_ends.setdefault("started a send or receive that has not finished", []).append(rank)
            for call in calls:
                call.mode = layout.UNWATCHED
    causes = run.records.keys() - graph.blocked.keys()
    causes |= {rank for wait in graph.waits if wait.completed_on for rank in wait.calls}
    for rank, front in fronts.items():
        for call in pending[rank]:
            peers = run.records[rank].groups[call.group].ranks if call.kind == layout.COLLECTIVE else [call.peer]
            if call.id > front.id and not causes.isdisjoint(peers):
                gaps.doubts[rank] = f"rank {rank} may be waiting in a later call than its oldest send or receive"


def _add_notes(run: Run, gaps: Gaps, catalogue: Catalogue, tables: dict[int, Table]) -> None:
    lacking = [rank for rank in range(run.world_size) if rank not in run.records]
    backends = {description.spec.backend for description in catalogue.descriptions}
    notes = run.notes
    if lacking:
        notes.insert(0, f"no dump of {name_ranks(lacking)}")
    if gaps.unlisted:
        names = ", ".join(gaps.unlisted[:8]) + ", ..." * (len(gaps.unlisted) > 8)
        notes.append(f"the members of group {names} are not on record; ranks that never used one are not counted in it")
    if "gloo" not in backends and (
        failed := [rank for rank, record in run.records.items() if (record.packed["failed"] == GIVEN_UP).any()]
    ):
        notes.append(f"{name_ranks(failed)} gave up on a call; dumps do not say when, or whether it had timed out")
    if "gloo" in backends:
        notes.append("gloo's dumps lack sends, receives, roots and reduce ops, so a fault in those is not seen")
    elif not backends & {"mpi", "ucc"} and not any(d.spec.root or d.spec.reduce_op for d in catalogue.descriptions):
        notes.append("these dumps lack roots and reduce ops, so a mismatch in those is not seen")
    if catalogue.descriptions:
        if any(table.only_active for table in tables.values()):
            notes.append("completed calls are left out of these dumps, so a mismatch with one of them is not seen")
        return
    if busy := [rank for rank, table in tables.items() if any(one != other for one, other in table.status.values())]:
        gaps.loose_ends["counted calls that have not completed, but listed none; dump with includeCollectives"] = busy
    elif not any(table.status for table in tables.values()):
        gaps.loose_ends["recorded no call; set TORCH_FR_BUFFER_SIZE to turn the recorder on"] = list(run.records)
