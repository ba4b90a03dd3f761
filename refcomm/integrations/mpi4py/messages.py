"""Tracks sends and receives.

Each wrapper looks its call up in place, since a shared function would add to the cost of every message.
"""

from __future__ import annotations

from functools import partial
from pickle import PicklingError
from sys import _getframe
from threading import get_ident
from typing import Any

from mpi4py import MPI
from numpy import ndarray

from refcomm.integrations.mpi4py.calls import KnownCall, TrackedCall
from refcomm.integrations.mpi4py.datatypes import type_key
from refcomm.integrations.mpi4py.inspector import Inspector
from refcomm.integrations.mpi4py.interceptor import Interceptor
from refcomm.integrations.mpi4py.message_buffers import inspect_message
from refcomm.integrations.mpi4py.pending import PendingRequests
from refcomm.integrations.mpi4py.strict_send import synchronous
from refcomm.records.layout import BLOCKED, RECV, SEND, UNWATCHED
from refcomm.transports.patching import Method, patch, renamed

_ANY_SOURCE, _ANY_TAG, _Status = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.Status
# The communicator is not tracked, the call is new, or it has no caller.
_MISSES = (KeyError, ValueError)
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


def install(interceptor: Interceptor, pending: PendingRequests, inspector: Inspector | None, strict_send: bool) -> None:
    wrap = _MessageWrappers(interceptor, pending, inspector, strict_send)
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


class _MessageWrappers:
    """A call with PROC_NULL, or with a rank or tag that MPI will refuse, is passed on without an entry."""

    def __init__(
        self, interceptor: Interceptor, pending: PendingRequests, inspector: Inspector | None, strict_send: bool
    ) -> None:
        self._interceptor = interceptor
        self._inspect = partial(inspect_message, inspector)
        self._tracker = interceptor.tracker
        self._pending = pending
        self._strict_send = strict_send
        self._groups = interceptor.groups.by_handle

    def send(self, method: Method, posts: bool) -> Method:
        name = method.__name__
        groups, end, keep = self._groups, self._tracker.end, self._pending.keep
        pickles = name.islower()
        # A buffered send has copied its data by the time that it returns, and waits for nobody.
        lends = posts and name != "Ibsend"
        mode = UNWATCHED if posts or name.lower() == "bsend" else BLOCKED
        method = self._strict(method)

        def send(comm: Any, data: Any, dest: Any, tag: Any = 0) -> Any:
            is_plain = type(data) is ndarray and data.ndim < 2 and data.size
            dtype = None if pickles else data.dtype if is_plain else type_key(data)
            try:
                frame = _getframe(1)
                plan: KnownCall | None = groups[comm.handle].plans[
                    id(frame.f_code), frame.f_lasti, get_ident(), name, dtype
                ]
            except _MISSES:
                plan = self._plan(comm, mode, SEND, name, dtype)
            if plan is None:
                return self._untracked(name, not posts, method, comm, data, dest, tag)
            verify = None if plan.inspected else self._inspect(plan, data, dest)[1]
            if (entry := plan.begin_message(dest, tag)) is None:
                return method(comm, data, dest, tag)
            if verify:
                entry.loan = verify(lends)
            try:
                result = method(comm, data, dest, tag)
            except BaseException as error:
                entry.note_error(error)
                # An interrupt may have come after the message had gone.
                (TrackedCall.withdraw if isinstance(error, _REFUSALS) else TrackedCall.abandon)(entry)
                raise
            if posts:
                keep(result, entry)
            else:
                end(entry)
            return result

        return renamed(send, data="obj" if pickles else "buf")

    def receive(self, method: Method) -> Method:
        name, pickles = method.__name__, method.__name__.islower()
        groups = self._groups

        def receive(
            comm: Any, buf: Any = None, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG, status: Any = None
        ) -> Any:
            dtype = None if pickles else buf.dtype if type(buf) is ndarray and buf.ndim < 2 else type_key(buf)
            try:
                frame = _getframe(1)
                plan: KnownCall | None = groups[comm.handle].plans[
                    id(frame.f_code), frame.f_lasti, get_ident(), name, dtype
                ]
            except _MISSES:
                plan = self._plan(comm, BLOCKED, RECV, name, dtype)
            if plan is None:
                return self._untracked(name, True, method, comm, buf, source, tag, status)
            verify = None
            if not plan.inspected:
                buf, verify = self._inspect(plan, buf, source)
            if (entry := plan.begin_message(source, tag)) is None:
                return method(comm, buf, source, tag, status)
            if verify:
                entry.loan = verify(False)
            if entry.needs_status and status is None:
                status = _Status()
            try:
                result = method(comm, buf, source, tag, status)
            except BaseException as error:
                entry.note_error(error)
                entry.abandon()
                raise
            entry.finish(status)
            return result

        return receive if pickles else _requiring_a_buffer(receive)

    def post_receive(self, method: Method) -> Method:
        name, pickles = method.__name__, method.__name__.islower()
        groups, keep = self._groups, self._pending.keep

        def post_receive(comm: Any, buf: Any = None, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG) -> Any:
            dtype = None if pickles else buf.dtype if type(buf) is ndarray and buf.ndim < 2 else type_key(buf)
            try:
                frame = _getframe(1)
                plan: KnownCall | None = groups[comm.handle].plans[
                    id(frame.f_code), frame.f_lasti, get_ident(), name, dtype
                ]
            except _MISSES:
                plan = self._plan(comm, UNWATCHED, RECV, name, dtype)
            verify = None
            if plan is not None and not plan.inspected:
                buf, verify = self._inspect(plan, buf, source)
            request = method(comm, buf, source, tag)
            if plan is not None and (entry := plan.begin_message(source, tag)) is not None:
                entry.loan = verify(True) if verify else None
                keep(request, entry)
            return request

        return post_receive if pickles else _requiring_a_buffer(post_receive)

    def persistent_send(self, method: Method) -> Method:
        name, method = method.__name__, self._strict(method)

        def persistent_send(comm: Any, buf: Any, dest: Any, tag: Any = 0) -> Any:
            return self._prepare(method, comm, SEND, name, buf, dest, tag)

        return persistent_send

    def persistent_receive(self, method: Method) -> Method:
        def persistent_receive(comm: Any, buf: Any, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG) -> Any:
            return self._prepare(method, comm, RECV, method.__name__, buf, source, tag)

        return persistent_receive

    def exchange(self, method: Method) -> Method:
        """Sendrecv in its five forms. The entry that is waited for is the receive's, if there is one."""
        name = method.__name__
        posts, pickles, replaces = name.startswith("I"), name.islower(), name.endswith("replace")
        groups, end = self._groups, self._tracker.end
        call = _in_one_form(method, posts, replaces)

        def learn(comm: Any, out: Any, back: Any) -> KnownCall | None:
            sending = self._plan(comm, UNWATCHED, SEND, name, out)
            receiving = self._plan(comm, UNWATCHED if posts else BLOCKED, RECV, name, back, out)
            if sending and receiving:
                receiving.beside = sending
            return receiving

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
            is_plain = type(data) is ndarray and data.ndim < 2 and data.size
            out = None if pickles else data.dtype if is_plain else type_key(data)
            back = (
                None
                if pickles
                else recvbuf.dtype
                if type(recvbuf) is ndarray and recvbuf.ndim < 2
                else type_key(recvbuf)
            )
            try:
                frame = _getframe(1 + replaces)
                key = (id(frame.f_code), frame.f_lasti, get_ident(), name, back, out)
                plan: KnownCall | None = groups[comm.handle].plans[key]
            except _MISSES:
                plan = learn(comm, out, back)
            if plan is None:
                return self._untracked(
                    name, not posts, call, comm, data, dest, sendtag, recvbuf, source, recvtag, status
                )
            verify = outgoing = None
            if not plan.beside.inspected and (verify_send := self._inspect(plan.beside, data, dest)[1]):
                # On loan for a moment, so that a receive into the same memory is found.
                outgoing = verify_send(not replaces)
            if not plan.inspected:
                recvbuf, verify = self._inspect(plan, recvbuf, source)
            sent, received = plan.beside.begin_message(dest, sendtag), plan.begin_message(source, recvtag)
            if received and verify:
                received.loan = verify(False)
            if outgoing:
                outgoing.end(is_complete=False)
            if received is None:
                if sent and not posts:
                    self._tracker.watch(sent, BLOCKED, True)
            elif received.needs_status and status is None:
                status = _Status()
            try:
                result = call(comm, data, dest, sendtag, recvbuf, source, recvtag, status)
            except BaseException as error:
                # The message may have gone out, and counting one too many proves nothing false.
                for entry in filter(None, (sent, received)):
                    entry.note_error(error)
                    entry.abandon()
                raise
            if not posts:
                if sent is not None:
                    end(sent)
                if received is not None:
                    received.finish(status)
            elif waited := received or sent:
                if sent and received:
                    received.then = partial(end, sent)
                self._pending.keep(result, waited)
            return result

        def one_buffer(
            comm: Any,
            buf: Any,
            dest: Any,
            sendtag: Any = 0,
            source: Any = _ANY_SOURCE,
            recvtag: Any = _ANY_TAG,
            status: Any = None,
        ) -> Any:
            return two_buffers(comm, buf, dest, sendtag, buf, source, recvtag, status)

        return one_buffer if replaces else renamed(two_buffers, data="sendobj" if pickles else "sendbuf")

    def _plan(self, comm: Any, mode: int, kind: int, name: str, dtype: Any, *more: Any) -> KnownCall | None:
        """None for a communicator that is not tracked."""
        group = self._groups.get(comm.handle)
        return None if group is None else self._interceptor.plan_message(group, mode, kind, name, dtype, *more)

    def _prepare(self, method: Method, comm: Any, kind: int, name: str, buf: Any, rank: Any, tag: Any) -> Any:
        if (plan := self._plan(comm, UNWATCHED, kind, name, type_key(buf))) is None:
            return method(comm, buf, rank, tag)
        buf, verify = self._inspect(plan, buf, rank)
        request = method(comm, buf, rank, tag)
        self._pending.keep_persistent(request.handle, plan, rank, tag)
        if verify:
            self._pending.verifiers[request.handle] = partial(verify, name != "Bsend_init")
        return request

    def _strict(self, method: Method) -> Method:
        return synchronous(method, self._groups) if self._strict_send else method

    def _untracked(self, name: str, blocks: bool, method: Method, *args: Any) -> Any:
        return self._interceptor.unseen(name, method, args, {}) if blocks else method(*args)


def _in_one_form(method: Method, posts: bool, replaces: bool) -> Method:
    """A form of Sendrecv, taking the arguments of Sendrecv itself."""

    def call(comm: Any, data: Any, dest: Any, sendtag: Any, buf: Any, source: Any, recvtag: Any, status: Any) -> Any:
        return method(
            comm, data, dest, sendtag, *([] if replaces else [buf]), source, recvtag, *([] if posts else [status])
        )

    return call if posts or replaces else method


def _requiring_a_buffer(receive: Method) -> Method:
    receive.__defaults__ = (receive.__defaults__ or ())[1:]
    return receive
