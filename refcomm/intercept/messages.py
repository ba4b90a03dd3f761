"""Tracks sends, receives and probes."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from typing import Any

import mpi4py
from mpi4py import MPI
from numpy import ndarray

from refcomm.intercept.communicators import Communicator
from refcomm.intercept.datatypes import type_key, type_name
from refcomm.intercept.patching import Method, original, patch
from refcomm.intercept.pending import Pending, Posted
from refcomm.intercept.recorder import Entry, Plan, Recorder
from refcomm.ranks import fold
from refcomm.records import layout
from refcomm.records.layout import BLOCKED, RECV, SEND, SENT_WORD, UNWATCHED
from refcomm.records.model import Json

_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
_MAX_TAG = (1 << 31) - 1
_SYNCHRONOUS = {"Send": "Ssend", "send": "ssend", "Isend": "Issend", "isend": "issend", "Send_init": "Ssend_init"}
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
        self._words = recorder.tracker.writer.words
        self._enter = recorder.enter

    def send(self, method: Method, posts: bool) -> Method:
        name = method.__name__
        groups, begin, leave, add = self._groups, self._begin_send, self._recorder.leave, self._pending.add
        pickles, first = name.islower(), "obj" if name.islower() else "buf"
        # A buffered send waits for nobody.
        mode = UNWATCHED if posts or name.lower() == "bsend" else BLOCKED
        method = self._strict(method)

        def send(comm: Any, data: Any, dest: Any, tag: Any = 0) -> Any:
            group = groups.get(comm.handle)
            if group is None:
                return self._untracked(name, not posts, method, comm, data, dest, tag)
            what = (name, None if pickles else data.dtype if type(data) is ndarray else type_key(data))
            frame = _getframe(1)
            plan = group.plans.get((id(frame.f_code), frame.f_lasti, get_ident(), what)) or self._learn(group, what)
            entry = begin(plan, mode, dest, tag)
            if entry is None:
                return method(comm, data, dest, tag)
            try:
                result = method(comm, data, dest, tag)
            except BaseException as error:
                self._abandon_send(entry, dest, tag, error)
                raise
            if posts:
                add(result, Posted(entry))
            else:
                leave(entry)
            return result

        return _named(send, data=first)

    def receive(self, method: Method) -> Method:
        name, pickles = method.__name__, method.__name__.islower()
        groups, begin, leave, count = (
            self._groups,
            self._begin_receive,
            self._recorder.leave,
            self._pending.count_received,
        )

        def receive(
            comm: Any, buf: Any = None, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG, status: Any = None
        ) -> Any:
            group = groups.get(comm.handle)
            if group is None:
                return self._untracked(name, True, method, comm, buf, source, tag, status)
            what = (name, None if pickles else buf.dtype if type(buf) is ndarray else type_key(buf))
            frame = _getframe(1)
            plan = group.plans.get((id(frame.f_code), frame.f_lasti, get_ident(), what)) or self._learn(group, what)
            entry = begin(plan, BLOCKED, source, tag)
            if entry is None:
                return method(comm, buf, source, tag, status)
            wild = source == _ANY_SOURCE or tag == _ANY_TAG
            if wild and status is None:
                status = MPI.Status()
            try:
                result = method(comm, buf, source, tag, status)
            except BaseException:
                self._abandon_receive(entry)
                raise
            if wild:
                count(entry, status.Get_source(), status.Get_tag())
            else:
                count(entry, int(source), int(tag))
            leave(entry)
            return result

        return _named(receive, required=not pickles)

    def post_receive(self, method: Method) -> Method:
        name, pickles = method.__name__, method.__name__.islower()
        groups, begin, add = self._groups, self._begin_receive, self._pending.add

        def post_receive(comm: Any, buf: Any = None, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG) -> Any:
            request = method(comm, buf, source, tag)
            group = groups.get(comm.handle)
            if group is not None:
                what = (name, None if pickles else buf.dtype if type(buf) is ndarray else type_key(buf))
                frame = _getframe(1)
                plan = group.plans.get((id(frame.f_code), frame.f_lasti, get_ident(), what)) or self._learn(group, what)
                if (entry := begin(plan, UNWATCHED, source, tag)) is not None:
                    add(request, Posted(entry, int(source), int(tag)))
            return request

        return _named(post_receive, required=not pickles)

    def persistent_send(self, method: Method) -> Method:
        name, method = method.__name__, self._strict(method)

        def persistent_send(comm: Any, buf: Any, dest: Any, tag: Any = 0) -> Any:
            request = method(comm, buf, dest, tag)
            if (group := self._groups.get(comm.handle)) and dest != MPI.PROC_NULL:
                plan = self._learn(group, (name, type_key(buf)))
                self._keep(request, group, lambda: Posted(_certain(self._begin_send(plan, UNWATCHED, dest, tag))))
            return request

        return persistent_send

    def persistent_receive(self, method: Method) -> Method:
        def persistent_receive(comm: Any, buf: Any, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG) -> Any:
            request = method(comm, buf, source, tag)
            if (group := self._groups.get(comm.handle)) and source != MPI.PROC_NULL:
                plan, match = self._learn(group, (method.__name__, type_key(buf))), (int(source), int(tag))
                self._keep(
                    request, group, lambda: Posted(_certain(self._begin_receive(plan, UNWATCHED, *match)), *match)
                )
            return request

        return persistent_receive

    def exchange(self, method: Method) -> Method:
        """Sendrecv in its five forms. The entry that is waited for is the receive's, if there is one."""
        name = method.__name__
        posts, pickles, replaces = name.startswith("I"), name.islower(), name.endswith("replace")
        mode = UNWATCHED if posts else BLOCKED

        def run(comm: Any, data: Any, dest: Any, sendtag: Any, buf: Any, source: Any, recvtag: Any, status: Any) -> Any:
            group = self._groups.get(comm.handle)
            arguments = (comm, data, dest, sendtag, *(() if replaces else (buf,)), source, recvtag)
            if group is None:
                return self._untracked(name, not posts, method, *arguments, *(() if posts else (status,)))
            plans, frame = group.plans, _getframe(2)
            code, line, thread = id(frame.f_code), frame.f_lasti, get_ident()
            what = (name, None if pickles else data.dtype if type(data) is ndarray else type_key(data))
            plan = plans.get((code, line, thread, what)) or self._learn(group, what)
            sent = self._begin_send(plan, mode if _is_null(source) else UNWATCHED, dest, sendtag)
            what = (name, None if pickles else buf.dtype if type(buf) is ndarray else type_key(buf))
            plan = plans.get((code, line, thread, what)) or self._learn(group, what)
            receiving = self._begin_receive(plan, mode, source, recvtag)
            posted = Posted(receiving, int(source), int(recvtag)) if receiving else sent and Posted(sent)
            if posted and receiving:
                posted.beside = sent
                if status is None and posted.needs_status:
                    status = MPI.Status()
            try:
                result = method(*arguments) if posts else method(*arguments, status)
            except BaseException:
                # The message may have gone out, and counting one too many proves nothing false.
                for entry in filter(None, (sent, receiving)):
                    self._abandon_receive(entry)
                raise
            if posted and posts:
                self._pending.add(result, posted)
            elif posted:
                self._pending.finish(posted, status)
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
        entry = self._begin_receive(self._learn(group, (name, None)), BLOCKED, source, tag)
        try:
            if blocks:
                result = method(*lead, source, tag, status)
            if entry and takes:
                self._pending.count_received(entry, status.Get_source(), status.Get_tag())
            return result
        finally:
            if entry:
                self._recorder.leave(entry)

    def _learn(self, group: Communicator, what: tuple[str, Any]) -> Plan:
        def describe() -> Json:
            sources = {"sources": fold(group.peers)} if group.is_inter else {}
            return {"op": what[0], "backend": "mpi", "dtype": type_name(what[1]), **sources}

        return self._recorder.plan(group, _getframe(1), what, describe)

    def _begin_send(self, plan: Plan, mode: int, dest: Any, tag: Any) -> Entry | None:
        group = plan.group
        if type(dest) is not int or type(tag) is not int:
            dest, tag = _whole_numbers(dest, tag)
        flow = group.outbound.get((dest, tag))
        if flow is not None:
            # No other thread can run within this statement, which calls nothing.
            self._words[flow.word] = number = self._words[flow.word] + 1
            if flow.dtype is not plan.dtype or flow.thread != plan.thread:
                flow.turn(plan, number)
        elif 0 <= dest < len(group.peers) and 0 <= tag <= _MAX_TAG:
            number = self._recorder.open_flow(plan, dest, tag, SENT_WORD)
        else:
            return None
        return self._enter(plan, mode, SEND, group.peers[dest], tag, number)

    def _begin_receive(self, plan: Plan, mode: int, source: Any, tag: Any) -> Entry | None:
        peers = plan.group.peers
        if type(source) is not int or type(tag) is not int:
            source, tag = _whole_numbers(source, tag)
        if 0 <= source < len(peers):
            peer = peers[source]
        elif source == _ANY_SOURCE:
            peer = layout.ANY_SOURCE
        else:
            return None
        if 0 <= tag <= _MAX_TAG:
            return self._enter(plan, mode, RECV, peer, tag, 0)
        return self._enter(plan, mode, RECV, peer, layout.ANY_TAG, 0) if tag == _ANY_TAG else None

    def _abandon_send(self, entry: Entry, dest: Any, tag: Any, error: BaseException) -> None:
        flow = entry.plan.group.outbound.get((int(dest), int(tag)))
        if flow is not None:
            flow.in_order = False
            # An interrupt may have come after the message had gone.
            self._words[flow.word] -= isinstance(error, Exception)
        self._recorder.fail(entry)

    def _abandon_receive(self, entry: Entry) -> None:
        # Whether it took a message is not known, so later ones cannot be paired by their numbers.
        for flow in list(entry.plan.group.inbound.values()):
            flow.in_order = False
        self._recorder.fail(entry)

    def _keep(self, request: Any, group: Communicator, start: Callable[[], Posted]) -> None:
        def on_free() -> None:
            group.persistent -= 1

        group.persistent += 1
        self._pending.keep(request, start, on_free)

    def _untracked(self, name: str, blocks: bool, method: Method, *args: Any) -> Any:
        return self._recorder.unseen(name, method, args, {}) if blocks else method(*args)

    def _strict(self, method: Method) -> Method:
        if not self._strict_send or method.__name__ not in _SYNCHRONOUS:
            return method
        synchronous = original(MPI.Comm, _SYNCHRONOUS[method.__name__])

        def send(comm: Any, *args: Any) -> Any:
            # pkl5 sends an object as several messages, and its matched probe takes none until all have come.
            standard = comm.handle not in self._groups or _getframe(2).f_code.co_filename == _PKL5
            return (method if standard else synchronous)(comm, *args)

        return send


def _whole_numbers(rank: Any, tag: Any) -> tuple[int, int]:
    try:
        return operator.index(rank), operator.index(tag)
    except TypeError:
        return MPI.PROC_NULL, 0


def _is_null(rank: Any) -> bool:
    return _whole_numbers(rank, 0)[0] == MPI.PROC_NULL


def _certain(entry: Entry | None) -> Entry:
    assert entry is not None, "MPI has accepted the rank and the tag"
    return entry


def _named(function: Any, required: bool = False, data: str = "data") -> Method:
    """Give a wrapper the names that mpi4py gives its parameters. With `required`, the buffer has no default."""
    names = {"data": data}
    code = function.__code__
    function.__code__ = code.replace(co_varnames=tuple(names.get(name, name) for name in code.co_varnames))
    function.__defaults__ = function.__defaults__[required:]
    return function  # type: ignore[no-any-return]
