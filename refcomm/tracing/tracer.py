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
from refcomm.buffers.footprints import Footprint, footprint, is_torch
from refcomm.commtensor import arrays, claims, eager
from refcomm.commtensor.claims import Handle
from refcomm.commtensor.operations import Effect, Operation
from refcomm.commtensor.places import user_line
from refcomm.commtensor.tensor import wrap
from refcomm.commtensor.trees import by_path, leaves, mapped
from refcomm.core.work import Work
from refcomm.runtime.world import ProcessGroup, member
from refcomm.tracing import guards, live
from refcomm.tracing.ambient import Ambient
from refcomm.tracing.graph import Node, Slot
from refcomm.tracing.values import Flight, Provenance, Value
from refcomm.tracing.watches import is_data

_PYTHON_VALUES = (type(None), bool, int, float, complex, str, bytes, range, type, enum.Enum, np.dtype, ProcessGroup)


class Tracer:
    def __init__(self) -> None:
        self.recording = True
        # The thread on which it is making a call that it records.
        self.communicating = 0
        # The arrays that are known to be older than the trace, by id.
        self.older: dict[int, Any] = {}
        self._knows_all_tensors = False
        self._nodes: list[Node] = []
        # By the id of its array, which it keeps alive, a wrapper for each array that has a slot.
        self._known: dict[int, Handle] = {}
        self._flights: list[Flight] = []
        self._works: dict[Work, Slot] = {}
        # Each with its array, which keeps the address from being given to another.
        self._written: dict[Footprint, Any] = {}
        # By id, the tensors that an optimizer or a scheduler has changed.
        self._stepped: dict[int, Any] = {}
        # For each plain array that was read, the array, and a cell with its value at that time.
        self._plain: list[tuple[Any, list[Any]]] = []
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
            result = mapped(lambda leaf: self._lifted(leaf, copied=True), result)
            for flight in list(self._flights):
                self._land(flight)
            self._add("output", lambda *_: [], (self._slots(result),), {}, [])
            for work in self._works:
                if work._call.error is None:
                    claims.wait(work._call)
            # An array that the function left alone may be one that it closes over, and may change between replays.
            for array, cell in self._plain:
                if arrays.same_values(array, cell[0]):
                    cell[0] = array
            return self._nodes

    def close(self) -> None:
        """Wrappers that the function has stored somewhere must not keep the whole run alive."""
        self.recording = False
        self.older, self._known, self._works, self._written, self._stepped = {}, {}, {}, {}, {}
        self._plain, self._nodes, self._flights = [], [], []

    def know_all_tensors(self, tensors: list[Any]) -> None:
        """From here on, any other tensor that no recorded operation has made comes from code that is out of sight."""
        self.older |= {id(tensor): tensor for tensor in tensors}
        self._knows_all_tensors = True

    def has_used(self, array: Any) -> bool:
        return id(array._array if isinstance(array, Handle) else array) in self._known

    def adopt(self, handle: Handle) -> None:
        """The function has wrapped a plain array. Unless that is older than the trace, a replay makes it anew."""
        array = handle._array
        with self.paused():
            if id(array) in self._known or id(array) in self.older or is_torch(array):
                self._lifted(handle)
            else:
                self._refuse_alias(array)
                start = arrays.clone(array)
                self._constant(handle, lambda: wrap(arrays.clone(start)), Provenance())

    def operate(self, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.paused():
            given = leaves((args, kwargs))
            args, kwargs = mapped(self._lifted, (args, kwargs))
            lifted = leaves((args, kwargs))
            found = [leaf for leaf in lifted if isinstance(leaf, Handle)]
            if op.effect is Effect.DESCRIBES:
                for handle in found:
                    self._nodes += guards.on_description(handle, op.name)
                return eager.run(op, args, kwargs)
            if op.name == "repr":
                return f"tensor({arrays.form(found[0]._array)})"
            targets = [leaf for leaf in op.targets(args, kwargs) if isinstance(leaf, Handle)]
            self._admit_writes(op.name, targets)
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
            slots = [self._result(handle, found, traced) for handle in made]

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
            args, kwargs = mapped(self._lifted, (args, kwargs))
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
                self.older[id(tensor)] = self._stepped[id(tensor)] = tensor
                if id(tensor) in self._known:
                    self._known[id(tensor)]._value.memory.write(True)

    def communicate(self, name: str, parts: list[Part], make: Callable[..., Any]) -> Any:
        """Each part has a Work of its own."""
        with self.paused():
            _refuse_any_source(parts)
            memo: dict[int, Any] = {}

            def lift(leaf: Any) -> Any:
                return memo[id(leaf)] if id(leaf) in memo else memo.setdefault(id(leaf), self._lifted(leaf))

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
            self._admit_writes(parts[0][0].name if len(parts) == 1 else name[:-1], written)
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
                self._launch(slot, *side)
            return result

    def _launch(self, work: Slot, read: list[Handle], written: list[Handle]) -> None:
        flight = Flight(read, written)
        given = (work, *(value.slot for value in flight.results))
        self._add("comm_result", lambda args, _: [args], given, {}, [flight.slot], communicates=True)
        self._flights.append(flight)

    def _await(self, handle: Handle, writing: bool) -> None:
        for flight in list(self._flights):
            if flight.holds_up(handle, writing):
                self._land(flight)

    def _land(self, flight: Flight) -> None:
        """From here on the results have new slots, so that their uses are seen to follow from the wait."""
        self._flights.remove(flight)
        for value in flight.results:
            value.slot = Slot(value.slot.form)
        self._add("wait_comm", _wait, (flight.slot,), {}, [value.slot for value in flight.results], communicates=True)

    def _lifted(self, leaf: Any, copied: bool = False) -> Any:
        """An array as a wrapper that has a slot. With `copied`, each replay gets its own copy of a plain array."""
        if isinstance(leaf, Handle):
            if leaf._value is None or leaf._value.tracer is not self:
                if (twin := self._known.get(id(leaf._array))) is not None:
                    leaf._value = twin._value
                else:
                    self._refuse_unseen(leaf._array)
                    outside = leaf._wrap(leaf._array)
                    stepped = id(leaf._array) in self._stepped
                    self._constant(leaf, lambda: outside, Provenance(stepped, outside=True, written=stepped))
            return leaf
        if isinstance(leaf, np.generic) or not arrays.is_array(leaf):
            return leaf
        if id(leaf) in self._known:
            return self._known[id(leaf)]
        if is_torch(leaf):
            return self._lifted(wrap(leaf))
        self._refuse_alias(leaf)
        handle, cell = wrap(leaf), [arrays.clone(leaf)]
        self._plain.append((leaf, cell))
        self._constant(handle, lambda: wrap(arrays.clone(cell[0]) if copied else cell[0]), Provenance(unwatched=True))
        # The function may change it unseen, so each use takes its value afresh.
        del self._known[id(leaf)]
        return handle

    def _constant(self, handle: Handle, make: Callable[[], Handle], memory: Provenance) -> None:
        slot = self._name(handle, memory, by_identity=not isinstance(handle._array, np.generic))
        self._add("constant", lambda *_: [make()], (), {}, [slot], early=True)

    def _name(self, handle: Handle, memory: Provenance, by_identity: bool) -> Slot:
        slot = Slot(arrays.form(handle._array))
        handle._value = Value(self, slot, memory)
        if by_identity:
            self._known[id(handle._array)] = handle
        return slot

    def _result(self, handle: Handle, operands: list[Handle], traced: bool) -> Slot:
        twin = self._known.get(id(handle._array))
        if handle._value is None and twin is not None and is_torch(handle._array):
            handle._value = twin._value
        if handle._value is not None:
            # An operand that was written, or a plain tensor that came back as it was.
            slot = handle._value.slot = Slot(arrays.form(handle._array))
            return slot
        source = next((one for one in operands if arrays.is_view(handle._array, one._array)), None)
        memory = source._value.memory if source is not None else Provenance(traced)
        return self._name(handle, memory, by_identity=is_torch(handle._array))

    def _slots(self, tree: Any) -> Any:
        def slot(leaf: Any) -> Any:
            if isinstance(leaf, Handle):
                return leaf._value.slot
            return self._works.get(leaf, leaf) if isinstance(leaf, Work) else leaf

        return mapped(slot, tree)

    def _add(self, name: str, run: Any, args: Any, kwargs: Any, results: list[Slot], **flags: Any) -> None:
        self._nodes.append(Node(name, run, args, kwargs, results, user_line(), **flags))

    def _admit_writes(self, name: str, targets: list[Handle]) -> None:
        for handle in targets:
            if handle._value.memory.unwatched:
                raise RuntimeError(
                    f"trace: {name} at {user_line()} writes to a plain array, {arrays.form(handle._array)}, whose "
                    "later uses cannot be recorded; wrap it in CommTensor where it is made, and use only the wrapper"
                )
            self._written[footprint(handle._array)] = handle._array

    def _refuse_alias(self, array: Any) -> None:
        own = footprint(array)
        if any(own.meets(place) for place in self._written):
            raise RuntimeError(
                f"trace: a plain array, {arrays.form(array)}, is used at {user_line()} after its memory was written "
                "through a CommTensor; use only the wrapper and its views"
            )

    def _refuse_unseen(self, array: Any) -> None:
        if self._knows_all_tensors and is_torch(array) and id(array) not in self.older:
            raise RuntimeError(
                f"trace: a tensor used at {user_line()}, {arrays.form(array)}, was made by code that reports no "
                "operations, such as TorchScript, an extension, an autograd.Function, nn.Parameter() or "
                "torch.Tensor(); make it before trace, or with PyTorch's functions"
            )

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
        self.older |= {id(leaf): leaf for leaf in leaves(result) if is_torch(leaf)}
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
