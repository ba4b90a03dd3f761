"""What would have ended a call that hangs, but for one mistake."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from refcomm.analysis import locks
from refcomm.analysis.evidence import known
from refcomm.analysis.messages import last_message, send_site, unreceived
from refcomm.analysis.waits import Wait
from refcomm.ranks import name_ranks
from refcomm.records import layout
from refcomm.records.frames import place
from refcomm.records.model import Record, RecordedCall, Run

_PEERS_TRIED = 16


def near_misses(run: Run, wait: Wait) -> Iterator[str]:
    if wait.call.kind == layout.COLLECTIVE:
        yield from _lone_writes(run, wait)
        yield from _other_file_names(run, wait)
    if wait.met or wait.call.kind == layout.COLLECTIVE:
        return
    ((rank, call),) = wait.calls.items()
    if call.spec.lock:
        for holder, held in locks.holders(run, rank, call).items():
            yield f"rank {holder} holds the {held.spec.lock} lock that it took at {place(held.site)}"
        return
    for peer in filter(None, (known(run, peer) for peer in wait.awaited[:_PEERS_TRIED])):
        yield from never_started(peer, call.group, rank, call.tag, sends=call.kind == layout.RECV)
        if call.kind == layout.RECV and not call.spec.awaits:
            yield from _on_other_groups(run, peer, rank, call)
            yield from _taken_by_a_wildcard(run.records[rank], peer.rank, call)


def never_started(record: Record, group: str, peer: int, tag: int, sends: bool) -> Iterator[str]:
    """A rank's persistent requests that would match a message with `peer`."""
    for request in record.state.get("unstarted", ()):
        same_tag = request["tag"] == tag or layout.ANY_TAG in (tag, request["tag"])
        same_peer = request["peer"] in (peer, layout.ANY_SOURCE)
        if same_tag and same_peer and (request["group"], request["sends"]) == (group, sends):
            yield f"rank {record.rank} made a matching {request['op']} at {request['where']}, and never started it"


def _lone_writes(run: Run, wait: Wait) -> Iterator[str]:
    """The lines at which the library that waits has written to an open file on some of the ranks only."""
    library, is_compiled, _ = wait.call.site.get("library", "").partition(", ")
    writers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for record in filter(None, map(run.records.get, wait.group.ranks if is_compiled else ())):
        for name, places in record.state.get("writes", {}).items():
            for where in dict.fromkeys(places) if name in record.groups else ():
                writers[name, where].append(record.rank)
    for (name, where), ranks in writers.items():
        if f"(in {library}, " in where and len(ranks) < len(run.records[ranks[0]].groups[name].ranks):
            yield (
                f"only {name_ranks(ranks)} wrote to the file at {where}; "
                f"if {library} takes that line as collective, every rank must run it"
            )


def _other_file_names(run: Run, wait: Wait) -> Iterator[str]:
    """No proof, since two names may lead to one file."""
    names = {
        run.records[rank].state.get("opening"): rank for rank, call in wait.calls.items() if call.op == "File.Open"
    }
    if len(names) > 1 and None not in names:
        opens = ", and ".join(f"rank {rank} opens {name!r}" for name, rank in list(names.items())[:2])
        yield f"{opens}; MPI needs them to open the same file"


def _on_other_groups(run: Run, sender: Record, rank: int, receive: RecordedCall) -> Iterator[str]:
    for (group, target), tags in sender.channels.items():
        for tag in tags if target == rank and group != receive.group else ():
            is_alike = tag != layout.OTHER_TAGS and receive.tag in (tag, layout.ANY_TAG)
            if is_alike and (unreceived(run, group, sender.rank, rank, tag) or 0) > 0:
                yield (
                    f"rank {sender.rank} sent on another communicator, group {group}, at "
                    f"{send_site(sender, group, rank, tag)}, but rank {rank} receives on group {receive.group} "
                    f"at {place(receive.site)}"
                )


def _taken_by_a_wildcard(record: Record, sender: int, receive: RecordedCall) -> Iterator[str]:
    earlier = last_message(record, layout.RECV, receive.group, sender, receive.tag, ended=True)
    # A loop that always receives in one way has not lost a message to itself.
    if earlier and earlier.wildcard and place(earlier.site) != place(receive.site):
        yield (
            f"rank {record.rank}'s wildcard receive at {place(earlier.site)} took the last message from rank {sender} "
            f"(tag {earlier.tag})"
        )
