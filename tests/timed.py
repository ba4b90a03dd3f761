"""Plays a program in made-up time, and writes the records that its ranks would leave.

A program is a generator function of a rank, which yields steps:
(seconds,) of work; ("all_reduce" or "broadcast", group); ("send", "recv", "isend" or "irecv", peer); or ("wait",).
"""

import os
import random
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

from refcomm.records import layout
from refcomm.records.lines import lines_of
from refcomm.tracker.entries import CallRecord, Signature
from tests.simulation import SECOND, new_tracker, receive

EPOCH = 10**15
LATENCY = 20e-6
KINDS = {"send": layout.SEND, "isend": layout.SEND, "recv": layout.RECV, "irecv": layout.RECV}
# What the tracker's clock reads.
_now = [0]


def write_run(folder, size, program, groups=(), *, check=True, ring=2000, clock=None, jitter=0.0, seed=0, **texts):
    """`clock(host, time)` is what a host of 4 ranks reads at a true time. `jitter` scatters each piece of work.

    `texts` may give a `host`, a `label` and the arrays' `length`.
    With `totals=False`, the records are like those before version 1.6.
    """
    groups = [range(size), *groups]
    calls, hung = _play(size, program, groups, check, jitter, random.Random(seed))
    end = 60 + max((call.created for own in calls for call in own), default=0)
    for rank, own in enumerate(calls):

        def read(time, host=rank // 4):
            return 0 if time is None else EPOCH + round(SECOND * (clock(host, time) if clock else time))

        identity = {"check": check} | ({"host": texts["host"]} if "host" in texts else {})
        # A thousand files of full size would take longer to write and remove than the test takes.
        with mock.patch("os.posix_fallocate", lambda file, _, length: os.ftruncate(file, length)):
            tracker = new_tracker(folder, rank, size, ring, epoch=EPOCH, **identity)
        counters = {
            index: tracker.open_group(str(index), "undefined", ranks, 1800.0)
            for index, ranks in enumerate(groups)
            if rank in ranks
        }
        with mock.patch("refcomm.tracker.ring.monotonic_ns", lambda: _now[0]):
            _record(tracker, counters, own, read, texts.get("label"), texts.get("length", 65536))
            _now[0] = read(end if rank in hung else max((call.ended for call in own), default=0))
            if texts.get("totals", True):
                tracker.note_totals()
        tracker.note(ending={"how": "terminated"} if rank in hung else {"how": "finished"})
        tracker.beat(read(end if hung else own[-1].ended if own else 0))
        tracker.writer.close()
    return folder


def _play(size, program, groups, check, jitter, draw):
    calls, meetings, mail = [[] for _ in range(size)], defaultdict(dict), defaultdict(list)

    def play(rank):
        """Yields False while it is blocked."""
        now, counts, pending, steps = 0.0, defaultdict(int), [], program(rank)
        for op, *details in steps:
            if op == float("inf"):
                while True:
                    yield False
            if not isinstance(op, str):
                now += max(0.0, op * draw.gauss(1, jitter))
                continue
            if op != "wait":
                now += 1e-6
                counts[key := (KINDS.get(op), *details)] += 1
                call = SimpleNamespace(op=op, other=details[0], number=counts[key], created=now, waited=None)
                call.line, call.code, call.started, call.ended = steps.gi_frame.f_lineno, steps.gi_code, None, None
                calls[rank].append(call)
            if op in ("send", "isend"):
                mail[rank, call.other].append(now)
                call.started, call.ended = now, (now := now + LATENCY / 2)
            elif op == "irecv":
                pending.append(call)
            elif op in ("recv", "wait"):
                for waited in [call] if op == "recv" else [pending.pop(0) for _ in pending[:]]:
                    while len(mail[waited.other, rank]) < waited.number:
                        yield False
                    came = max(waited.created, mail[waited.other, rank][waited.number - 1]) + LATENCY
                    waited.waited = now if op == "wait" and came > now else None
                    waited.started = waited.ended = came
                    now = max(now, came)
            else:
                members, present = groups[call.other], meetings[call.other, call.number]
                present[rank] = now
                needed = members if check or op == "all_reduce" else [members[0], rank]
                yield True
                while len(present) < len(members) and not all(peer in present for peer in needed):
                    yield False
                last = max(present.values()) if needed is members else max(present[peer] for peer in needed)
                call.started = last + LATENCY if check else now
                call.ended = now = last + LATENCY + 10 * LATENCY * draw.uniform(1, 1.2)
            yield True

    players = {rank: play(rank) for rank in range(size)}
    moved = True
    while moved:
        moved = False
        for rank, player in list(players.items()):
            step = next(player, None)
            moved |= step is not False
            if step is None:
                del players[rank]
    return calls, set(players)


def _record(tracker, groups, calls, read, label, length):
    prepared = {}
    for call in calls:
        kind, op = KINDS.get(call.op, layout.COLLECTIVE), call.op.removeprefix("i")
        counters = groups[call.other if kind == layout.COLLECTIVE else 0]
        if (key := (op, call.line, counters.name)) not in prepared:
            spec = {"op": op, "backend": "mpi", "dtype": "float32", "inputs": [[length]], "outputs": [[length]]}
            if kind == layout.COLLECTIVE:
                spec |= {"shape": [[length]], "label": label, "root": counters.ranks[0] if op == "broadcast" else None}
            site = {"filename": call.code.co_filename, "line": call.line, "name": call.code.co_name}
            text = layout.encode(site | {"thread_id": 1, "thread_name": "MainThread"})
            lines = [*zip(lines_of(site))]
            prepared[key] = Signature(spec, 0), SimpleNamespace(text=text, position=-1, lines=lines, frame=site)
        entry, _now[0] = CallRecord(), read(call.created)
        peer, tag = (-1, -1) if kind == layout.COLLECTIVE else (call.other, 0)
        pairing = tracker.count(counters, peer, tag, layout.SENT_WORD) if kind == layout.SEND else 0
        blocks = call.op == op or call.waited is not None
        tracker.begin(
            entry, counters, *prepared[key], layout.BLOCKED if blocks else layout.UNWATCHED, kind, peer, tag, pairing
        )
        if call.ended is not None:
            if kind == layout.RECV:
                receive(tracker, entry, peer, tag, call.number)
            tracker.end(entry)
        for word, time in enumerate((call.created, call.started, call.ended, call.waited), layout.CREATED_WORD):
            entry.words[entry.base + word] = read(time)
