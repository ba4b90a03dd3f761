"""Gives a slot to each array that a traced function uses, and refuses those whose uses a replay could not follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refcomm.buffers.footprints import Footprint, footprint, is_torch
from refcomm.commtensor import arrays
from refcomm.commtensor.claims import Handle
from refcomm.commtensor.tensor import wrap
from refcomm.tracing.graph import Slot
from refcomm.tracing.values import Provenance, Value
from refcomm.tracker.sites import user_line


class KnownArrays:
    """Those of one tracer, which must be paused while this looks at an array."""

    def __init__(self, tracer: object, add_node: Callable[..., None]) -> None:
        self._tracer, self._add_node = tracer, add_node
        # The arrays that are known to be older than the trace, by id.
        self.older: dict[int, Any] = {}
        self._knows_all_tensors = False
        # By the id of its array, which it keeps alive, a wrapper for each array that has a slot.
        self._wrappers: dict[int, Handle] = {}
        # Each with its array, which keeps the address from being given to another.
        self._written: dict[Footprint, Any] = {}
        # By id, the tensors that an optimizer or a scheduler has changed.
        self._stepped: dict[int, Any] = {}
        # For each plain array that was read, the array, and a cell with its value at that time.
        self._plain: list[tuple[Any, list[Any]]] = []

    def know_all_tensors(self, tensors: list[Any]) -> None:
        """From here on, any other tensor that no recorded operation has made comes from code that is out of sight."""
        self.older |= {id(tensor): tensor for tensor in tensors}
        self._knows_all_tensors = True

    def has_used(self, array: Any) -> bool:
        return id(array._array if isinstance(array, Handle) else array) in self._wrappers

    def adopt(self, handle: Handle) -> None:
        """The function has wrapped a plain array. Unless that is older than the trace, a replay makes it anew."""
        array = handle._array
        if id(array) in self._wrappers or id(array) in self.older or is_torch(array):
            self.lifted(handle)
        else:
            self._refuse_alias(array)
            start = arrays.clone(array)
            self._constant(handle, lambda: wrap(arrays.clone(start)), Provenance())

    def lifted(self, leaf: Any, copied: bool = False) -> Any:
        """An array as a wrapper that has a slot. With `copied`, each replay gets its own copy of a plain array."""
        if isinstance(leaf, Handle):
            if leaf._value is None or leaf._value.tracer is not self._tracer:
                if (twin := self._wrappers.get(id(leaf._array))) is not None:
                    leaf._value = twin._value
                else:
                    self._refuse_unseen(leaf._array)
                    outside = leaf._wrap(leaf._array)
                    stepped = id(leaf._array) in self._stepped
                    self._constant(leaf, lambda: outside, Provenance(stepped, outside=True, written=stepped))
            return leaf
        if isinstance(leaf, np.generic) or not arrays.is_array(leaf):
            return leaf
        if id(leaf) in self._wrappers:
            return self._wrappers[id(leaf)]
        if is_torch(leaf):
            return self.lifted(wrap(leaf))
        self._refuse_alias(leaf)
        handle, cell = wrap(leaf), [arrays.clone(leaf)]
        self._plain.append((leaf, cell))
        self._constant(handle, lambda: wrap(arrays.clone(cell[0]) if copied else cell[0]), Provenance(unwatched=True))
        # The function may change it unseen, so each use takes its value afresh.
        del self._wrappers[id(leaf)]
        return handle

    def _constant(self, handle: Handle, make: Callable[[], Handle], memory: Provenance) -> None:
        slot = self._name(handle, memory, by_identity=not isinstance(handle._array, np.generic))
        self._add_node("constant", lambda *_: [make()], (), {}, [slot], early=True)

    def _name(self, handle: Handle, memory: Provenance, by_identity: bool) -> Slot:
        slot = Slot(arrays.form(handle._array))
        handle._value = Value(self._tracer, slot, memory)
        if by_identity:
            self._wrappers[id(handle._array)] = handle
        return slot

    def result(self, handle: Handle, operands: list[Handle], traced: bool) -> Slot:
        twin = self._wrappers.get(id(handle._array))
        if handle._value is None and twin is not None and is_torch(handle._array):
            handle._value = twin._value
        if handle._value is not None:
            # An operand that was written, or a plain tensor that came back as it was.
            slot = handle._value.slot = Slot(arrays.form(handle._array))
            return slot
        source = next((one for one in operands if arrays.is_view(handle._array, one._array)), None)
        memory = source._value.memory if source is not None else Provenance(traced)
        return self._name(handle, memory, by_identity=is_torch(handle._array))

    def note_step(self, tensor: Any) -> None:
        """An optimizer or a scheduler has changed a tensor."""
        self.older[id(tensor)] = self._stepped[id(tensor)] = tensor
        if id(tensor) in self._wrappers:
            self._wrappers[id(tensor)]._value.memory.write(True)

    def admit_writes(self, name: str, targets: list[Handle]) -> None:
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

    def keep_unchanged(self) -> None:
        """A plain array that the function left alone may be one that it closes over, and may change between replays."""
        for array, cell in self._plain:
            if arrays.same_values(array, cell[0]):
                cell[0] = array

    def clear(self) -> None:
        self.older, self._wrappers, self._written, self._stepped, self._plain = {}, {}, {}, {}, []
