"""Turns the operations and calls of a running function into nodes.

A node is replayed by the code that runs it outside a trace, so its waits follow the memory of the new arguments,
however these are laid out or overlap.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import numpy as np

from refcomm import ops
from refcomm.api.dispatch import Part, tracers
from refcomm.buffers.footprints import is_torch
from refcomm.commtensor import arrays, claims, eager
from refcomm.commtensor.claims import Handle
from refcomm.commtensor.operations import Effect, Operation
from refcomm.commtensor.tensor import wrap
from refcomm.commtensor.trees import by_path, leaves, mapped
from refcomm.core.work import Work
from refcomm.runtime.world import ProcessGroup, member
from refcomm.tracing import guards, live
from refcomm.tracing.ambient import Ambient
from refcomm.tracing.graph import Node, Slot
from refcomm.tracing.known_arrays import KnownArrays
from refcomm.tracing.values import PendingCall, Provenance, Value
from refcomm.tracing.watches import is_data
from refcomm.tracker.sites import user_line

_PYTHON_VALUES = (type(None), bool, int, float, complex, str, bytes, range, type, enum.Enum, np.dtype, ProcessGroup)


class Tracer:
    def __init__(self) -> None:
        self.recording = True
        # The thread on which it is making a call that it records.
        self.communicating = 0
        self.known = KnownArrays(self, self._add)
        self._nodes: list[Node] = []
        self._pending: list[PendingCall] = []
        self._works: dict[Work, Slot] = {}
        self.parameters: tuple[Any, ...] = ()
        self.ambient = Ambient()
        # An operation that raised on traced data. If the function goes on, it has branched on that data.
        self._raised: str | None = None
        # Whether the run has set or cleared gradients yet, other than one at a time.
        self._has_changed_gradients = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, tracers[get_ident()] = tracers.get(get_ident()), None
        try:
            yield
        finally:
            tracers[get_ident()] = before

    def begin(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments, wrapped."""

        def enter(leaf: Any) -> Any:
            if not isinstance(leaf, Handle) and not arrays.is_array(leaf):
                return leaf
            # It is known by its wrapper alone: the same array, passed twice or closed over, is another in a replay.
            handle = leaf._wrap(leaf._array) if isinstance(leaf, Handle) else wrap(leaf)
            handle._value = Value(self, Slot(arrays.form(handle._array)), Provenance(traced=True), form_is_checked=True)
            self._add("input", lambda *_: [], (), {}, [handle._value.slot])
            return handle

        with self.paused():
            wrapped: tuple[Any, ...] = mapped(enter, args)
            self.parameters = self._slots(wrapped)
        return wrapped

    def finish(self, result: Any) -> list[Node]:
        """All calls have ended when this returns."""
        if self._raised:
            raise RuntimeError(
                f"trace: {self._raised} raised on traced data, and the function went on. Control flow that depends "
                "on that data cannot be replayed"
            )
        with self.paused():
            for path, leaf in by_path(result, "result").items():
                if not isinstance(leaf, (Handle, Work, *_PYTHON_VALUES)) and not is_data(leaf):
                    raise TypeError(
                        f"trace: {path}: expected arrays and simple values in lists, tuples, dicts and dataclasses, "
                        f"got {type(leaf).__name__}"
                    )
            result = mapped(lambda leaf: self.known.lifted(leaf, copied=True), result)
            for call in list(self._pending):
                self._add_wait(call)
            self._add("output", lambda *_: [], (self._slots(result),), {}, [])
            for work in self._works:
                if work._call.error is None:
                    claims.wait(work._call)
            self.known.keep_unchanged()
            return self._nodes

    def close(self) -> None:
        """Wrappers that the function has stored somewhere must not keep the whole run alive."""
        self.recording = False
        self.known.clear()
        self._nodes, self._pending, self._works = [], [], {}

    def adopt(self, handle: Handle) -> None:
        with self.paused():
            self.known.adopt(handle)

    def operate(self, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.paused():
            given = leaves((args, kwargs))
            args, kwargs = mapped(self.known.lifted, (args, kwargs))
            lifted = leaves((args, kwargs))
            found = [leaf for leaf in lifted if isinstance(leaf, Handle)]
            if op.effect is Effect.DESCRIBES:
                for handle in found:
                    self._nodes += guards.on_description(handle, op.name)
                return eager.run(op, args, kwargs)
            if op.name == "repr":
                return f"tensor({arrays.form(found[0]._array)})"
            targets = [leaf for leaf in op.targets(args, kwargs) if isinstance(leaf, Handle)]
            self.known.admit_writes(op.name, targets)
            errors = self.ambient.before_operation(op.name, [handle._array for handle in found])
            try:
                result = eager.run(op, args, kwargs)
            except Exception as error:
                # These are how Python and libraries ask whether a value supports something.
                if not isinstance(error, (AttributeError, TypeError)) and any(h._value.memory.traced for h in found):
                    self._raised = f"{op.name} at {user_line()}"
                raise
            varies = self.ambient.after_operation() or op.draws or any(map(_is_torch_generator, lifted))
            varies |= self._note_gradients(op, found)
            if not targets:
                result = _told_apart(result, found)
            made = _arrays_in(result)
            only_views = op.effect is Effect.VIEWS and all(isinstance(leaf, Handle) for leaf in leaves(result))
            for handle, writing in eager.uses(op, args, kwargs, found[1:] if only_views else found):
                self._await(handle, writing)
            # Turning a tensor into NumPy's view of it, or into its own `.data`, keeps it in sight.
            leaks = op.effect is Effect.EXPORTS and op.name not in ("numpy", "data")
            if leaks or any(leaf is not None for leaf in leaves(result) if not is_data(leaf)):
                return self._let_out(op, found, result)
            traced = varies or any(handle._value.memory.traced for handle in found[op.imitates :])
            early = not (varies or targets or any(handle._value.memory.written for handle in found))
            for handle in targets:
                handle._value.memory.write(traced)
            slot_args, slot_kwargs = self._slots((args, kwargs))
            slots = [self.known.result(handle, found, traced) for handle in made]

            def replay(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Handle]:
                with np.errstate(**errors) if errors else contextlib.nullcontext():
                    return _arrays_in(eager.run(op, args, kwargs))

            self._add(op.name, replay, slot_args, slot_kwargs, slots, early=early)
            # An operand that comes back does so as it was passed. PyTorch shows the uses of its plain tensors.
            passed = {id(handle): leaf for handle, leaf in zip(lifted, given, strict=True)}
            fresh = (passed.get(id(one), one._array if is_torch(one._array) else one) for one in made)
            return mapped(lambda leaf: next(fresh) if is_data(leaf) else leaf, result)

    def _note_gradients(self, op: Operation, operands: list[Handle]) -> bool:
        """Whether the operation gets a gradient that this run has made."""
        self._has_changed_gradients |= op.name == "backward"
        if op.name != "grad" or len(operands) != 1:
            return False
        if operands[0]._value.memory.outside:
            self._nodes += guards.on_description(operands[0], "requires_grad")
            if not self._has_changed_gradients and not operands[0]._value.memory.written:
                self._nodes.append(guards.on_gradient(operands[0]))
        return self._has_changed_gradients

    def call_live(self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """One node, which calls the method again."""
        label = f"{type(owner).__name__}.{name}"

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
            live.call(owner, name, args, kwargs)
            return []

        with self.paused():
            args, kwargs = mapped(self.known.lifted, (args, kwargs))
            self.ambient.before_operation(label, [])
            for leaf in leaves((args, kwargs)):
                if isinstance(leaf, Handle):
                    self._await(leaf, False)
            for tensor in live.tensors(owner):
                self._await(wrap(tensor), True)
            self._add(label, run, self._slots(args), self._slots(kwargs), [])
            run(args, kwargs)
            self.ambient.after_operation()
            self._has_changed_gradients |= name == "zero_grad"
            for tensor in live.tensors(owner) if name == "step" else ():
                self.known.note_step(tensor)

    def communicate(self, name: str, parts: list[Part], make: Callable[..., Any]) -> Any:
        """Each part has a Work of its own."""
        with self.paused():
            _refuse_any_source(parts)
            memo: dict[int, Any] = {}

            def lift(leaf: Any) -> Any:
                return memo[id(leaf)] if id(leaf) in memo else memo.setdefault(id(leaf), self.known.lifted(leaf))

            arguments = mapped(lift, [given for _, given in parts])
            sides = [
                [
                    [leaf for leaf in leaves(given.get(side)) if side and leaf is not None]
                    for side in (op.reads, op.writes)
                ]
                for (op, _), given in zip(parts, arguments, strict=True)
            ]
            read, written = ([leaf for side in sides for leaf in side[index]] for index in (0, 1))
            for leaf in (*read, *written):
                if not isinstance(leaf, Handle):
                    raise TypeError(f"trace: {name}: expected NumPy, PyTorch or CuPy arrays, got {type(leaf).__name__}")
            self.known.admit_writes(parts[0][0].name if len(parts) == 1 else name[:-1], written)
            self.communicating = get_ident()
            try:
                result = make(*arguments)
            finally:
                self.communicating = 0
            for handle in read:
                self._await(handle, False)
            for handle in written:
                self._await(handle, True)
                handle._value.memory.write(True)

            # The parts of a batch are its one argument; any other call is its own only part.
            is_batch = name != parts[0][0].node

            def replay(_: object, given: dict[str, Any]) -> list[Any]:
                return list(_works(make(*given["ops"]) if is_batch else make(given))) or [None]

            slots = [Slot() for _ in parts]
            given = {"ops": arguments} if is_batch else arguments[0]
            self._add(name, replay, (), self._slots(given), slots, communicates=True)
            self._works.update(zip(_works(result), slots, strict=False))
            for slot, side in zip(slots, sides, strict=True):
                self._add_pending(slot, *side)
            return result

    def _add_pending(self, work: Slot, read: list[Handle], written: list[Handle]) -> None:
        call = PendingCall(read, written)
        given = (work, *(value.slot for value in call.results))
        self._add("comm_result", lambda args, _: [args], given, {}, [call.slot], communicates=True)
        self._pending.append(call)

    def _await(self, handle: Handle, writing: bool) -> None:
        for call in list(self._pending):
            if call.holds_up(handle, writing):
                self._add_wait(call)

    def _add_wait(self, call: PendingCall) -> None:
        """From here on the results have new slots, so that their uses are seen to follow from the wait."""
        self._pending.remove(call)
        for value in call.results:
            value.slot = Slot(value.slot.form)
        self._add("wait_comm", _wait, (call.slot,), {}, [value.slot for value in call.results], communicates=True)

    def _slots(self, tree: Any) -> Any:
        def slot(leaf: Any) -> Any:
            if isinstance(leaf, Handle):
                return leaf._value.slot
            return self._works.get(leaf, leaf) if isinstance(leaf, Work) else leaf

        return mapped(slot, tree)

    def _add(self, name: str, run: Any, args: Any, kwargs: Any, results: list[Slot], **flags: Any) -> None:
        self._nodes.append(Node(name, run, args, kwargs, results, user_line(), **flags))

    def _let_out(self, op: Operation, operands: list[Handle], result: Any) -> Any:
        """Data has become a Python value, on which the function may branch. A replay must find the same data."""
        line = user_line()
        if any(handle._value.memory.traced for handle in operands):
            raise RuntimeError(
                f"trace: {op.name} at {line} takes traced data out of the graph. Control flow and Python values that "
                "depend on it cannot be replayed; use array operations such as np.where, or do this outside trace"
            )
        if op.effect is Effect.EXPORTS and operands:
            if not isinstance(result, np.ndarray):
                raise RuntimeError(f"trace: {op.name} at {line} hands out memory whose uses cannot be recorded")
            result = result.view()
            result.flags.writeable = False
        self.known.older |= {id(leaf): leaf for leaf in leaves(result) if is_torch(leaf)}
        self._nodes += map(guards.on_values, operands)
        return result


def _is_torch_generator(leaf: Any) -> bool:
    return type(leaf).__name__ == "Generator" and type(leaf).__module__.startswith("torch")


def _told_apart(result: Any, operands: list[Handle]) -> Any:
    """`contiguous()` may return its operand now and a copy in a replay, and plain tensors are known by identity."""
    array = result._array if isinstance(result, Handle) else result
    if is_torch(array) and any(array is handle._array for handle in operands):
        return result._wrap(array[...]) if isinstance(result, Handle) else array[...]
    return result


def _arrays_in(result: Any) -> list[Handle]:
    return [leaf if isinstance(leaf, Handle) else wrap(leaf) for leaf in leaves(result) if is_data(leaf)]


def _wait(args: tuple[Any, ...], _: object) -> list[Any]:
    work, *results = args[0]
    if work is not None:
        claims.wait(work._call)
    return list(results)


def _works(result: Any) -> list[Work]:
    return [work for work in (result if isinstance(result, list) else [result]) if isinstance(work, Work)]


def _refuse_any_source(parts: list[Part]) -> None:
    for op, given in parts:
        if op in (ops.RECV, ops.SENDRECV) and all(
            given.get(name) is None for name in ("src", "group_src", "group_peer")
        ):
            group = member(given["group"])
            if group is not None and group.size > 2:
                raise RuntimeError(
                    f"trace: the receive at {user_line()} takes any source, so a replay may hear from another rank "
                    "than the function has acted on; name the source"
                )
