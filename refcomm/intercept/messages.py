"""Tracks sends, receives and probes."""

from __future__ import annotations

import operator
import os
from pickle import PicklingError
from sys import _getframe
from threading import get_ident
from types import FrameType
from typing import Any

import mpi4py
from mpi4py import MPI
from numpy import ndarray

from refcomm.intercept.communicators import Communicator
from refcomm.intercept.datatypes import type_key, type_name
from refcomm.intercept.patching import Method, original, patch
from refcomm.intercept.pending import Pending
from refcomm.intercept.recorder import Recorder
from refcomm.intercept.routes import Entry, Route
from refcomm.ranks import fold
from refcomm.records import layout
from refcomm.records.layout import BLOCKED, RECV, SEND, UNWATCHED
from refcomm.records.model import Json

_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
_MAX_TAG = (1 << 31) - 1
_SYNCHRONOUS = {"Send": "Ssend", "send": "ssend", "Isend": "Issend", "isend": "issend", "Send_init": "Ssend_init"}
_REFUSALS = (
    AttributeError,
    BufferError,
    LookupError,
    OverflowError,
    PicklingError,
    TypeError,
    ValueError,
    MPI.Exception,
)
_PKL5 = os.path.join(os.path.dirname(mpi4py.__file__), "util", "pkl5.py")


def install(recorder: Recorder, pending: Pending, strict_send: bool) -> None:
    wrap = _Wrappers(recorder, pending, strict_send)
    for name in ("Send", "Ssend", "Rsend", "Bsend", "send", "ssend", "bsend"):
        patch(MPI.Comm, name, wrap.send, False)
        patch(MPI.Comm, f"{'i' if name.islower() else 'I'}{name.lower()}", wrap.send, True)
        patch(MPI.Comm, f"{name}_init", wrap.persistent_send)
    for name in ("Recv", "recv"):
        patch(MPI.Comm, name, wrap.receive)
    for name in ("Irecv", "irecv"):
        patch(MPI.Comm, name, wrap.post_receive)
    patch(MPI.Comm, "Recv_init", wrap.persistent_receive)
    for name in ("Sendrecv", "sendrecv", "Isendrecv", "Sendrecv_replace", "Isendrecv_replace"):
        patch(MPI.Comm, name, wrap.exchange)
    for name in ("Probe", "Iprobe", "Mprobe", "Improbe"):
        for spelling in (name, name.lower()):
            patch(MPI.Comm, spelling, wrap.probe, "m" in name.lower())
            patch(MPI.Message, spelling, wrap.probe_for_message)


class _Wrappers:
    """A call with PROC_NULL, or with a rank or tag that MPI will refuse, is passed on without an entry."""

    def __init__(self, recorder: Recorder, pending: Pending, strict_send: bool) -> None:
        self._recorder = recorder
        self._pending = pending
        self._strict_send = strict_send
        self._groups = recorder.groups.by_handle

    def send(self, method: Method, posts: bool) -> Method:
        name = method.__name__
        groups, leave, add = self._groups, self._recorder.leave, self._pending.add
        pickles = name.islower()
        # A buffered send waits for nobody.
        mode = UNWATCHED if posts or name.lower() == "bsend" else BLOCKED
        method = self._strict(method)

        def send(comm: Any, data: Any, dest: Any, tag: Any = 0) -> Any:
            group = groups.get(comm.handle)
            if group is None:
                return self._untracked(name, not posts, method, comm, data, dest, tag)
            frame = _getframe(1)
            dtype = None if pickles else data.dtype if type(data) is ndarray else type_key(data)
            key = (id(frame.f_code), frame.f_lasti, get_ident(), name, dtype, dest, tag)
            try:
                route = group.routes[key]
            except (KeyError, TypeError):
                if (found := self._learn(group, frame, key, mode, SEND)) is None:
                    return method(comm, data, dest, tag)
                route = found
            entry = route.begin()
            try:
                result = method(comm, data, dest, tag)
            except BaseException as error:
                # An interrupt may have come after the message had gone.
                (self._recorder.withdraw if isinstance(error, _REFUSALS) else self._abandon)(entry)
                raise
            if posts:
                add(result, entry)
            else:
                leave(entry)
            return result

        return _named(send, data="obj" if pickles else "buf")

    def receive(self, method: Method) -> Method:
        name, pickles = method.__name__, method.__name__.islower()
        groups, finish = self._groups, self._recorder.finish

        def receive(
            comm: Any, buf: Any = None, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG, status: Any = None
        ) -> Any:
            group = groups.get(comm.handle)
            if group is None:
                return self._untracked(name, True, method, comm, buf, source, tag, status)
            frame = _getframe(1)
            dtype = None if pickles else buf.dtype if type(buf) is ndarray else type_key(buf)
            key = (id(frame.f_code), frame.f_lasti, get_ident(), name, dtype, source, tag)
            try:
                route = group.routes[key]
            except (KeyError, TypeError):
                if (found := self._learn(group, frame, key, BLOCKED, RECV)) is None:
                    return method(comm, buf, source, tag, status)
                route = found
            if route.is_wild and status is None:
                status = MPI.Status()
            entry = route.begin()
            try:
                result = method(comm, buf, source, tag, status)
            except BaseException:
                self._abandon(entry)
                raise
            finish(entry, status)
            return result

        return _named(receive, required=not pickles)

    def post_receive(self, method: Method) -> Method:
        name, pickles = method.__name__, method.__name__.islower()
        groups, add = self._groups, self._pending.add

        def post_receive(comm: Any, buf: Any = None, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG) -> Any:
            request = method(comm, buf, source, tag)
            group = groups.get(comm.handle)
            if group is not None:
                frame = _getframe(1)
                dtype = None if pickles else buf.dtype if type(buf) is ndarray else type_key(buf)
                key = (id(frame.f_code), frame.f_lasti, get_ident(), name, dtype, source, tag)
                try:
                    route: Route | None = group.routes[key]
                except (KeyError, TypeError):
                    route = self._learn(group, frame, key, UNWATCHED, RECV)
                if route is not None:
                    add(request, route.begin())
            return request

        return _named(post_receive, required=not pickles)

    def persistent_send(self, method: Method) -> Method:
        name, method = method.__name__, self._strict(method)

        def persistent_send(comm: Any, buf: Any, dest: Any, tag: Any = 0) -> Any:
            request = method(comm, buf, dest, tag)
            self._keep(request, comm, SEND, name, type_key(buf), dest, tag)
            return request

        return persistent_send

    def persistent_receive(self, method: Method) -> Method:
        def persistent_receive(comm: Any, buf: Any, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG) -> Any:
            request = method(comm, buf, source, tag)
            self._keep(request, comm, RECV, method.__name__, type_key(buf), source, tag)
            return request

        return persistent_receive

    def exchange(self, method: Method) -> Method:
        """Sendrecv in its five forms. The entry that is waited for is the receive's, if there is one."""
        name = method.__name__
        posts, pickles, replaces = name.startswith("I"), name.islower(), name.endswith("replace")
        mode, leave, finish = UNWATCHED if posts else BLOCKED, self._recorder.leave, self._recorder.finish

        def learn(group: Communicator, frame: FrameType, key: tuple[Any, ...]) -> tuple[Route | None, Route | None]:
            receiving = self._route(group, mode, RECV, name, *key[7:])
            pair = self._route(group, UNWATCHED if receiving else mode, SEND, name, *key[4:7]), receiving
            if route := pair[0] or receiving:
                self._recorder.shortcut(route, frame, key, pair)
            return pair

        def run(comm: Any, data: Any, dest: Any, sendtag: Any, buf: Any, source: Any, recvtag: Any, status: Any) -> Any:
            group = self._groups.get(comm.handle)
            given = (
                (comm, data, dest, sendtag, source, recvtag)
                if replaces
                else (comm, data, dest, sendtag, buf, source, recvtag)
            )
            if group is None:
                return self._untracked(name, not posts, method, *given, *(() if posts else (status,)))
            frame = _getframe(2)
            out = None if pickles else data.dtype if type(data) is ndarray else type_key(data)
            back = None if pickles else buf.dtype if type(buf) is ndarray else type_key(buf)
            key = (id(frame.f_code), frame.f_lasti, get_ident(), name, out, dest, sendtag, back, source, recvtag)
            try:
                sending, receiving = group.routes[key]
            except (KeyError, TypeError):
                sending, receiving = learn(group, frame, key)
            if receiving and receiving.is_wild and status is None:
                status = MPI.Status()
            sent, received = sending and sending.begin(), receiving and receiving.begin()
            try:
                result = method(*given) if posts else method(*given, status)
            except BaseException:
                # The message may have gone out, and counting one too many proves nothing false.
                for entry in filter(None, (sent, received)):
                    self._abandon(entry)
                raise
            if not posts:
                if sent:
                    leave(sent)
                if received:
                    finish(received, status)
            elif sent or received:
                if sent and received:
                    received.beside, received.is_plain = sent, False
                self._pending.add(result, received or sent)
            return result

        def two_buffers(
            comm: Any,
            data: Any,
            dest: Any,
            sendtag: Any = 0,
            recvbuf: Any = None,
            source: Any = _ANY_SOURCE,
            recvtag: Any = _ANY_TAG,
            status: Any = None,
        ) -> Any:
            return run(comm, data, dest, sendtag, recvbuf, source, recvtag, status)

        def one_buffer(
            comm: Any,
            buf: Any,
            dest: Any,
            sendtag: Any = 0,
            source: Any = _ANY_SOURCE,
            recvtag: Any = _ANY_TAG,
            status: Any = None,
        ) -> Any:
            return run(comm, buf, dest, sendtag, buf, source, recvtag, status)

        return one_buffer if replaces else _named(two_buffers, data="sendobj" if pickles else "sendbuf")

    def probe(self, method: Method, takes: bool) -> Method:
        """A matched probe takes its message, and so counts as the receive. One that finds nothing leaves no entry."""
        name = method.__name__

        def probe(comm: Any, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG, status: Any = None) -> Any:
            return self._probe(name, takes, comm, method, (comm,), source, tag, status)

        return probe

    def probe_for_message(self, method: Method) -> Method:
        name = f"Message.{method.__name__}"

        def probe(cls: type, comm: Any, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG, status: Any = None) -> Any:
            return self._probe(name, True, comm, method, (cls, comm), source, tag, status)

        return probe

    def _probe(
        self, name: str, takes: bool, comm: Any, method: Method, lead: Any, source: Any, tag: Any, status: Any
    ) -> Any:
        blocks = method.__name__[0] not in "Ii"
        group = self._groups.get(getattr(comm, "handle", -1))
        if group is None:
            return self._untracked(name, blocks, method, *lead, source, tag, status)
        if takes and status is None:
            status = MPI.Status()
        if not blocks and not (result := method(*lead, source, tag, status)):
            return result
        route = self._route(group, BLOCKED, RECV, name, None, source, tag)
        entry = route and route.begin()
        try:
            if blocks:
                result = method(*lead, source, tag, status)
        except BaseException:
            if entry:
                self._recorder.fail(entry)
            raise
        if entry and takes:
            self._recorder.finish(entry, status)
        elif entry:
            self._recorder.leave(entry)
        return result

    def _learn(self, group: Communicator, frame: FrameType, key: tuple[Any, ...], mode: int, kind: int) -> Route | None:
        route = self._route(group, mode, kind, *key[3:])
        return route and self._recorder.shortcut(route, frame, key)

    def _route(
        self, group: Communicator, mode: int, kind: int, name: str, dtype: Any, rank: Any, tag: Any
    ) -> Route | None:
        try:
            rank, tag = operator.index(rank), operator.index(tag)
        except TypeError:
            return None
        any_source, any_tag = kind == RECV and rank == _ANY_SOURCE, kind == RECV and tag == _ANY_TAG
        if not (any_source or 0 <= rank < len(group.peers)) or not (any_tag or 0 <= tag <= _MAX_TAG):
            return None

        def describe() -> Json:
            sources = {"sources": fold(group.peers)} if group.is_inter else {}
            return {"op": name, "backend": "mpi", "dtype": type_name(dtype), **sources}

        to = layout.ANY_SOURCE if any_source else rank, layout.ANY_TAG if any_tag else tag
        return self._recorder.route(group, (name, dtype), describe, mode, kind, *to)

    def _abandon(self, entry: Entry) -> None:
        # Whether a message has passed is not known, so later ones cannot be paired by their numbers.
        group = entry.plan.group
        for flow in list((group.inbound if entry.route.kind == RECV else group.outbound).values()):
            flow.in_order = False
        self._recorder.fail(entry)

    def _keep(self, request: Any, comm: Any, kind: int, *call: Any) -> None:
        group = self._groups.get(comm.handle)
        if group is None or (route := self._route(group, UNWATCHED, kind, *call)) is None:
            return

        def on_free() -> None:
            group.persistent -= 1

        group.persistent += 1
        self._pending.persistent[request.handle] = (route, on_free)

    def _untracked(self, name: str, blocks: bool, method: Method, *args: Any) -> Any:
        return self._recorder.unseen(name, method, args, {}) if blocks else method(*args)

    def _strict(self, method: Method) -> Method:
        if not self._strict_send or method.__name__ not in _SYNCHRONOUS:
            return method
        synchronous = original(MPI.Comm, _SYNCHRONOUS[method.__name__])

        def send(comm: Any, *args: Any) -> Any:
            standard = comm.handle not in self._groups or _has_more_parts(_getframe(2))
            return (method if standard else synchronous)(comm, *args)

        return send


def _has_more_parts(caller: FrameType) -> bool:
    """pkl5 sends an object as several messages, and its matched probe receives none until all have come."""
    if caller.f_code.co_filename != _PKL5 or caller.f_code.co_name != "_send_raw":
        return False
    names = caller.f_locals
    return "bigmpi" not in names or any(names.get("sbuf") is not last for last in names.get("bufs", ())[-1:])


def _named(function: Any, required: bool = False, data: str = "data") -> Method:
    """Give a wrapper the names that mpi4py gives its parameters. With `required`, the buffer has no default."""
    names = {"data": data}
    code = function.__code__
    function.__code__ = code.replace(co_varnames=tuple(names.get(name, name) for name in code.co_varnames))
    function.__defaults__ = function.__defaults__[required:]
    return function  # type: ignore[no-any-return]
