"""Describes each of mpi4py's collectives by what its ranks must agree on.

A reader has the method's signature and returns a hashable summary of the arguments, which is all that a repeated
call pays for. `describe` turns a summary into a spec.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mpi4py import MPI
from numpy import ndarray

from refcomm.analysis.transfers import RAW, Share
from refcomm.integrations.mpi4py.datatypes import Element, Message, brief, parse, parse_mixed
from refcomm.records.model import Json

if TYPE_CHECKING:
    from refcomm.integrations.mpi4py.communicators import Communicator

# What is sent, what is received, the reduce op's handle, and the root.
Summary = tuple[Any, Any, Any, Any]

_SUM = MPI.SUM
_PREDEFINED = ("SUM", "PROD", "MIN", "MAX", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR", "MINLOC", "MAXLOC")
OP_NAMES = {getattr(MPI, name).handle: name for name in _PREDEFINED}
_NOTHING = (None, None, None, None)


def no_data(*args: Any, **kwargs: Any) -> Summary:
    return _NOTHING


def _broadcast(buf: Any, root: Any = 0, info: Any = None) -> Summary:
    return (buf.dtype, buf.nbytes) if type(buf) is ndarray and buf.ndim < 2 else brief(buf), None, None, root


def _rooted(sendbuf: Any, recvbuf: Any, root: Any = 0, info: Any = None) -> Summary:
    return brief(sendbuf), brief(recvbuf), None, root


def _exchange(sendbuf: Any, recvbuf: Any, info: Any = None) -> Summary:
    return (
        (sendbuf.dtype, sendbuf.nbytes) if type(sendbuf) is ndarray and sendbuf.ndim < 2 else brief(sendbuf),
        (recvbuf.dtype, recvbuf.nbytes) if type(recvbuf) is ndarray and recvbuf.ndim < 2 else brief(recvbuf),
        None,
        None,
    )


def _reduce(sendbuf: Any, recvbuf: Any, op: Any = _SUM, root: Any = 0, info: Any = None) -> Summary:
    return brief(sendbuf), brief(recvbuf), op.handle, root


def _reduce_everywhere(sendbuf: Any, recvbuf: Any, op: Any = _SUM, info: Any = None) -> Summary:
    # mpi4py itself requires the two buffers to agree.
    return (
        None,
        (recvbuf.dtype, recvbuf.nbytes) if type(recvbuf) is ndarray and recvbuf.ndim < 2 else brief(recvbuf),
        op.handle,
        None,
    )


def _reduce_blocks(sendbuf: Any, recvbuf: Any, op: Any = _SUM, info: Any = None) -> Summary:
    return sendbuf is MPI.IN_PLACE or sendbuf is None, brief(recvbuf), op.handle, None


def _reduce_scatter(sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Any = _SUM, info: Any = None) -> Summary:
    return None if recvcounts is None else tuple(recvcounts), brief(recvbuf), op.handle, None


def _bcast_object(obj: Any, root: Any = 0) -> Summary:
    return None, None, None, root


def _rooted_object(sendobj: Any, root: Any = 0) -> Summary:
    return None, None, None, root


def _reduce_object(sendobj: Any, op: Any = _SUM, root: Any = 0) -> Summary:
    return None, None, op.handle if type(op) is MPI.Op else -1, root


def _reduce_object_everywhere(sendobj: Any, op: Any = _SUM) -> Summary:
    return None, None, op.handle if type(op) is MPI.Op else -1, None


class Collective(NamedTuple):
    """`family` is the blocking form's name, and `name` what goes on record."""

    family: str
    name: str
    read: Callable[..., Summary] = no_data


BUFFER_READERS: dict[str, Callable[..., Summary]] = {
    "Barrier": no_data,
    "Bcast": _broadcast,
    **dict.fromkeys(("Gather", "Gatherv", "Scatter", "Scatterv"), _rooted),
    **dict.fromkeys(("Allgather", "Allgatherv", "Alltoall", "Alltoallv", "Alltoallw"), _exchange),
    **{f"Neighbor_{name}": _exchange for name in ("allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw")},
    "Reduce": _reduce,
    **dict.fromkeys(("Allreduce", "Scan", "Exscan"), _reduce_everywhere),
    "Reduce_scatter_block": _reduce_blocks,
    "Reduce_scatter": _reduce_scatter,
}
OBJECT_READERS: dict[str, Callable[..., Summary]] = {
    "bcast": _bcast_object,
    **dict.fromkeys(("gather", "scatter"), _rooted_object),
    **dict.fromkeys(("allgather", "alltoall", "neighbor_allgather", "neighbor_alltoall"), no_data),
    "reduce": _reduce_object,
    **dict.fromkeys(("allreduce", "scan", "exscan"), _reduce_object_everywhere),
}


def describe(call: Collective, summary: Summary, group: Communicator, comm: Any) -> Json:
    spec: Json = {"op": call.name, "backend": "mpi"}
    if call.family == "Create_intercomm":
        spec["unseen"] = "waits for the other group too"
    if group.is_inter:
        # The two sides pass different roots and counts, and some ranks pass nothing of significance.
        return spec | {"inter": True}
    send, receive, op, root = summary
    if op is not None:
        spec["reduce_op"] = OP_NAMES.get(op, "user-defined")
    # Whatever is wrong with the arguments, mpi4py is about to say so.
    with contextlib.suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        if root is not None:
            root = int(root)
            spec["root"] = group.peers[root]
        if call.family in BUFFER_READERS and call.family != "Barrier":
            spec["typed"] = True
            spec |= _data(call.family, send, receive, root, group, comm)
    return spec


def _data(family: str, send: Any, receive: Any, root: int, group: Communicator, comm: Any) -> Json:
    rank, size = group.rank, len(group.peers)
    everyone: Sequence[int] = range(size)
    at_root = rank == root
    if family.startswith("Neighbor_"):
        sources, targets = comm.inoutedges
        return _pairwise(family.removeprefix("Neighbor_").capitalize(), send, receive, targets, sources)
    if family == "Gatherv":
        own = _repeated(send, [root])
        return _pairs(own, _varying(receive, everyone) if at_root else [], rank if send is None else None)
    if family == "Scatterv":
        own = _repeated(receive, [root])
        return _pairs(_varying(send, everyone) if at_root else [], own, rank if receive is None else None)
    if family in ("Allgatherv", "Alltoallv", "Alltoallw"):
        if send is None and family == "Allgatherv":
            expected = _varying(receive, everyone)
            return _pairs(expected and [(peer, expected[rank][1]) for peer in everyone], expected)
        return _pairwise(family, receive if send is None else send, receive, everyone, everyone)
    if family == "Reduce_scatter":
        message = parse(receive)
        # Without counts, mpi4py gathers each rank's own.
        counted = {"splits": [int(count) for count in send]} if send else {}
        return counted | ({"dtype": message.element.name} if message and message.length else {})
    blocks = {
        "Bcast": [(send, 1)],
        "Gather": [(receive, size), (send, 1)] if at_root else [(send, 1)],
        "Scatter": [(send, size), (receive, 1)] if at_root else [(receive, 1)],
        "Allgather": [(receive, size), (send, 1)],
        "Alltoall": [(receive, size), (send, size)],
        "Reduce": [(receive if at_root else send, 1)],
        "Reduce_scatter_block": [(receive, size if send is True else 1)],
    }.get(family, [(receive, 1)])
    shares = [_even_share(message, parts) for value, parts in blocks if (message := parse(value))]
    if not shares:
        return {}
    (dtype, count, size), *others = shares
    spec = {"dtype": dtype, "shape": [[count]], "inputs": [[count]], "bytes": size}
    return spec | ({"other_buffer": list(others[0])} if others and others[0] != shares[0] else {})


def _share(element: Element, count: int) -> Share:
    size = count * element.size
    return (element.name, count * element.repeats, size) if size else (RAW, 0, 0)


def _even_share(message: Message, parts: int) -> Share:
    if message.counts is not None or not message.length:
        return _share(message.element, message.counts or 0)
    items = message.length // message.element.extent - (message.start or 0)
    return _share(message.element, items // max(parts, 1))


Shares = list[tuple[int, Share]] | None


def _repeated(value: Any, peers: Sequence[int], parts: int = 1) -> Shares:
    message = parse(value)
    return message and [(peer, _even_share(message, parts)) for peer in peers]


def _varying(value: Any, peers: Sequence[int]) -> Shares:
    message = parse(value, vector=True)
    if message is None or not peers:
        return None if peers else []
    counts = message.counts
    if counts is None:
        each, rest = divmod(message.length and message.length // message.element.extent, len(peers))
        counts = [each + (index < rest) for index in range(len(peers))]
    elif isinstance(counts, int):
        counts = [counts] * len(peers)
    return [(peer, _share(message.element, count)) for peer, count in zip(peers, counts, strict=True)]


def _mixed(value: Any, peers: Sequence[int]) -> Shares:
    items = parse_mixed(value)
    return None if items is None else [(peer, _share(*item)) for peer, item in zip(peers, items, strict=True)]


def _pairwise(family: str, send: Any, receive: Any, targets: Sequence[int], sources: Sequence[int]) -> Json:
    if family == "Alltoallw":
        return _pairs(_mixed(send, targets), _mixed(receive, sources))
    if family == "Alltoallv":
        return _pairs(_varying(send, targets), _varying(receive, sources))
    sent = _repeated(send, targets, len(targets) if family == "Alltoall" else 1)
    expected = _varying(receive, sources) if family == "Allgatherv" else _repeated(receive, sources, len(sources))
    return _pairs(sent, expected)


def _pairs(sent: Shares, expected: Shares, in_place: int | None = None) -> Json:
    """A rank that works in place sends itself nothing. One whose buffers are not understood claims nothing."""
    if in_place is not None and any(peer == in_place for peer, _ in sent or expected or ()):
        sent, expected = ([item for item in side or () if item[0] != in_place] for side in (sent, expected))
    if sent is None or expected is None:
        return {}
    return {
        key: [[peer, *share] for peer, share in side if share[2] and peer >= 0]
        for key, side in (("to", sent), ("from", expected))
    }
