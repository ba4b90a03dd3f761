"""Matches sends with receives, by the counters that both ends keep for each peer and tag."""

from __future__ import annotations

from collections.abc import Mapping

from refcomm.analysis.evidence import known
from refcomm.records import layout
from refcomm.records.frames import place
from refcomm.records.model import Record, RecordedCall, Run


def takes_a_message(call: RecordedCall) -> bool:
    """A probe that the program repeats is open between its turns, when it takes nothing."""
    return call.kind == layout.RECV and not call.op.lower().endswith(("iprobe", "improbe"))


def unreceived(run: Run, group: str, source: int, target: int, tag: int) -> int | None:
    """How many messages with a tag `source` has sent that `target` has not matched; None if not known."""
    sender, receiver = known(run, source), known(run, target)
    if sender is None or receiver is None:
        return None
    out, back = sender.channels.get((group, target), {}), receiver.channels.get((group, source), {})
    count = _difference(out, back, tag)
    if count and count > 0 and _from_unknown_senders(receiver, group):
        return 0 if _has_received_all(run, receiver, group) else None
    return count


def _from_unknown_senders(record: Record, group: str) -> int:
    return record.channels.get((group, record.rank), {}).get(layout.UNKNOWN_SENDER, (0, 0))[1]


def _has_received_all(run: Run, receiver: Record, group: str) -> bool:
    balance = 0
    for rank in receiver.groups[group].ranks:
        if (sender := known(run, rank)) is None:
            return False
        balance += sum(sent for sent, _ in sender.channels.get((group, receiver.rank), {}).values())
        balance -= sum(received for _, received in receiver.channels.get((group, rank), {}).values())
    return balance == 0


def _difference(out: Mapping[int, tuple[int, int]], back: Mapping[int, tuple[int, int]], tag: int) -> int | None:
    if tag == layout.ANY_TAG:
        return sum(max(0, sent - back.get(kept, (0, 0))[1]) for kept, (sent, _) in out.items())
    if all(tag in tags or layout.OTHER_TAGS not in tags for tags in (out, back)):
        return out.get(tag, (0, 0))[0] - back.get(tag, (0, 0))[1]
    # The tag has no counter of its own, but if the totals are level then nothing is under way.
    level = sum(counts[0] for counts in out.values()) == sum(counts[1] for counts in back.values())
    return 0 if level else None


def last_message(
    record: Record, kind: int, group: str, peer: int, tag: int, ended: bool = False, pairing: int = 0
) -> RecordedCall | None:
    """A rank's last send or receive on a channel, or with `pairing`, that of the message with this number."""
    for call in reversed(record.calls):
        same = (call.kind, call.group, call.peer) == (kind, group, peer) and tag in (call.tag, layout.ANY_TAG)
        if same and pairing in (0, call.pairing) and not (ended and call.is_open):
            return call
    rows = record.message_rows(kind, group, peer, tag)
    rows = rows[rows["ended"] != 0]
    rows = rows[rows["pairing"] == pairing] if pairing else rows
    return record.decode(rows[-1]) if record.decode and len(rows) else None


def send_site(record: Record, group: str, target: int, tag: int) -> str:
    """Where a rank last sent on a channel."""
    call = last_message(record, layout.SEND, group, target, tag)
    return place(call.site if call else None)


def is_being_received(run: Run, rank: int, send: RecordedCall) -> bool:
    receiver = known(run, send.peer)
    if receiver is None:
        return False
    # A rank with very many open calls does not list them all, and any of the rest may be the receive.
    if receiver.state.get("unlisted"):
        return True
    received = receiver.channels.get((send.group, rank), {}).get(send.tag, (0, 0))[1]
    received += _from_unknown_senders(receiver, send.group)
    posted = sum(
        call.is_open
        and call.group == send.group
        and takes_a_message(call)
        and call.tag in (send.tag, layout.ANY_TAG)
        and call.peer in (rank, layout.ANY_SOURCE)
        for call in receiver.calls
    )
    if send.pairing and receiver.identity.get("intercepted"):
        # There a receive is counted only when the program completes it, and earlier messages have first claim.
        return send.pairing <= received + posted
    return 0 < send.pairing <= received or posted > 0


def stray_message(run: Run, source: int, target: int, receive: RecordedCall) -> str | None:
    """A sentence on a message from `source` that `receive` would take but for its tag."""
    sender = known(run, source)
    if sender is None:
        return None
    for tag in sender.channels.get((receive.group, target), ()):
        if (
            tag not in (receive.tag, layout.OTHER_TAGS)
            and (unreceived(run, receive.group, source, target, tag) or 0) > 0
        ):
            return (
                f"rank {source} sent with tag {tag} at {send_site(sender, receive.group, target, tag)}, "
                f"but rank {target} receives with tag {receive.tag} at {place(receive.site)}"
            )
    return None
