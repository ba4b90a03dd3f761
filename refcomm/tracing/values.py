"""What a tracer knows of each array, and of each call that is still pending."""

from __future__ import annotations

from dataclasses import dataclass

from refcomm.buffers.footprints import footprint
from refcomm.commtensor.claims import Handle
from refcomm.tracing.graph import Slot


@dataclass(eq=False)
class Provenance:
    """Shared by an array and its views."""

    # Whether it holds anything that came from the arguments or from another rank.
    traced: bool = False
    # Whether the function has it as a plain NumPy or CuPy array, whose uses cannot be seen.
    unwatched: bool = False
    # Whether it outlives the call, so that each replay finds it as it then is.
    outside: bool = False
    written: bool = False

    def write(self, traced: bool) -> None:
        """What is written to an array that outlives the call may differ in the next run."""
        self.written = True
        self.traced |= traced or self.outside


@dataclass(eq=False)
class Value:
    tracer: object
    slot: Slot
    memory: Provenance
    form_is_checked: bool = False


class PendingCall:
    """A call that has no `wait_comm` yet, whether or not it has ended in this run."""

    def __init__(self, read: list[Handle], written: list[Handle]) -> None:
        self.slot = Slot()
        self.results: list[Value] = list(dict.fromkeys(handle._value for handle in written))
        # The wrappers keep the addresses from being given to other arrays.
        self._places = [(footprint(handle._array), False, handle) for handle in read]
        self._places += [(footprint(handle._array), True, handle) for handle in written]

    def holds_up(self, handle: Handle, writing: bool) -> bool:
        own = footprint(handle._array)
        return handle._value in self.results or any(
            (writing or writes) and own.meets(place) for place, writes, _ in self._places
        )
