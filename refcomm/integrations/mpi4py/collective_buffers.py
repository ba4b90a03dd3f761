"""Tells the inspector what each of mpi4py's collectives reads and writes on a rank. MPI ignores the other buffers."""

from __future__ import annotations

from functools import partial
from typing import Any

from mpi4py import MPI
from numpy import ndarray

from refcomm.integrations.mpi4py.calls import TrackedCall
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.descriptions import Description
from refcomm.integrations.mpi4py.inspector import Buffers, Inspector, describe
from refcomm.integrations.mpi4py.specs import Collective
from refcomm.verify.calls import Subject
from refcomm.verify.finite import can_overflow


def inspect_collective(
    inspector: Inspector, call: Collective, entry: TrackedCall, comm: Any, args: Any, kwargs: Any
) -> bool:
    """Whether later calls with the same description need no inspection."""
    group, fields = entry.plan.group, entry.signature.fields
    send = args[0] if args else kwargs.get("sendbuf", kwargs.get("buf", kwargs.get("sendobj")))
    receive = args[1] if len(args) > 1 and call.family != "Bcast" else kwargs.get("recvbuf")
    if not inspector.sees_every_call and _is_plain(send) and _is_plain(receive):
        return True
    subject, reduce_op = Subject.of(inspector.run.rank, entry), fields.get("reduce_op")
    if not fields.get("typed"):
        if reduce_op:
            inspector.scan_object(subject, send, reduce_op)
        return not (reduce_op and inspector.sees_every_call)
    buffers = _buffers(call.family, group, comm, fields.get("root"), send, receive)._replace(reduce_op=reduce_op)
    fits = inspector.inspect(subject, buffers, entry.plan)
    if verify := inspector.verifier(subject, buffers):
        if call.name.endswith("_init"):
            entry.verify = partial(verify, True)
        else:
            entry.loan = verify(call.name != call.family)
    return fits and not inspector.sees_every_call


def inspect_result(inspector: Inspector, entry: TrackedCall, result: Any) -> None:
    """A blocking collective has returned."""
    if entry.loan is not None:
        entry.loan.end()
    elif can_overflow(entry.signature.fields.get("reduce_op")):
        inspector.scan_object(Subject.of(inspector.run.rank, entry), result, None, is_result=True)


def _is_plain(argument: Any) -> bool:
    """Whether mpi4py takes all that it needs from the buffer itself, which has one order."""
    return not isinstance(argument, (list, tuple)) and not (isinstance(argument, ndarray) and argument.ndim > 1)


def _buffers(family: str, group: Communicator, comm: Any, root: int | None, send: Any, receive: Any) -> Buffers:
    """`root` is a global rank. The one buffer of a Bcast is `send`."""
    rank, size = group.rank, len(group.peers)
    if family.startswith("Neighbor_"):
        incoming, outgoing = comm.inoutedges
        found = _exchange(family.removeprefix("Neighbor_").capitalize(), send, receive, len(outgoing), len(incoming))
        # At a grid's edge there is a block for a neighbour that does not exist.
        out, back = ([at for at, peer in enumerate(side) if peer != MPI.PROC_NULL] for side in (outgoing, incoming))
        return Buffers(_only(found.send, out) if "toall" in family else found.send, _only(found.receive, back))
    at_root, in_place = root is None or root == group.peers[rank], send is MPI.IN_PLACE or send is None
    form = family[-1] if family[-1] in "vw" else ""
    if family == "Bcast":
        return Buffers(describe(send), None) if at_root else Buffers(None, describe(send))
    # In place, the root's own block does not move.
    others = [at for at in range(size if at_root else 0) if at != rank]
    if family.startswith("Scatter"):
        whole, own = describe(send, size, form) if at_root else None, describe(receive)
        return Buffers(whole if own else _only(whole, others), own)
    if family.startswith("Gather"):
        whole = describe(receive, size, form) if at_root else None
        return Buffers(describe(send), _only(whole, others) if in_place else whole)
    if family.startswith(("Allgather", "Alltoall")):
        found = _exchange(family, send, receive, size, size)
        own = found.receive if "toall" in family else _only(found.receive, [rank])
        return found._replace(send=own) if in_place else found
    blocks = size if family == "Reduce_scatter_block" else 1
    result = describe(receive, blocks if in_place else 1) if at_root else None
    is_written = in_place or family != "Exscan" or rank > 0
    return Buffers(result if in_place else describe(send, blocks), result if is_written else None)


def _exchange(family: str, send: Any, receive: Any, targets: int, sources: int) -> Buffers:
    form = family[-1] if family[-1] in "vw" else ""
    sent = describe(send, targets, form) if "toall" in family else describe(send)
    return Buffers(sent, describe(receive, sources, form))


def _only(side: Description | None, blocks: list[int]) -> Description | None:
    return side and side.only(blocks)
