"""`--leaks`: the lines that have made MPI handles which were never freed. mpi4py does not free one that is dropped."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from mpi4py import MPI

from refcomm.integrations.mpi4py.interceptor import caller
from refcomm.records.frames import place
from refcomm.tracker.sites import is_own
from refcomm.tracker.tracker import Tracker
from refcomm.transports.patching import Method, patch_round

_NOUNS: dict[type, str] = {
    **{MPI.Comm: "communicator", MPI.Datatype: "datatype", MPI.Group: "group", MPI.Op: "op"},
    **{MPI.Win: "window", MPI.Prequest: "persistent request"},
}
_MAKERS = (MPI.Comm, MPI.Intracomm, MPI.Intercomm, MPI.Topocomm, MPI.Cartcomm, MPI.Datatype, MPI.Group, MPI.Op, MPI.Win)
# How MPI's constructors are named. Those that give no handle, such as Create_keyval, are passed over by their result.
_VERBS = (
    *("Allocate", "Clone", "Create", "Difference", "Dup", "Excl", "Get_group", "Get_remote_group", "Incl"),
    *("Intersection", "Merge", "Range_", "Split", "Sub", "Union"),
)


class Leaks:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        # By noun and handle. MPI may give out one handle several times, and counts its references.
        self._made: dict[tuple[str, int], list[str]] = defaultdict(list)

    def install(self) -> None:
        """Round the tracking, which must be in place."""
        for cls in _MAKERS:
            for name in [name for name in vars(cls) if name.startswith(_VERBS) or name.endswith("_init")]:
                patch_round(cls, name, self._making)
        for kind in (MPI.Comm, MPI.Datatype, MPI.Group, MPI.Op, MPI.Win, MPI.Request):
            patch_round(kind, "Free", self._freeing)
        patch_round(MPI.Comm, "Disconnect", self._freeing)

    def count(self) -> Counter[tuple[str, str]]:
        """By noun and line."""
        return Counter((noun, line) for (noun, _), lines in self._made.copy().items() for line in lines)

    def _making(self, method: Method) -> Method:
        def make(*args: Any, **kwargs: Any) -> Any:
            made = method(*args, **kwargs)
            if (key := _key(made)) and not is_own(caller(1).f_code.co_filename):
                self._made[key].append(place(self._tracker.find_site().frame))
            return made

        return make

    def _freeing(self, method: Method) -> Method:
        def free(handle: Any) -> None:
            key = _key(handle)
            method(handle)
            if key in self._made and not is_own(caller(1).f_code.co_filename):
                self._made[key].pop()
                if not self._made[key]:
                    del self._made[key]

        return free


def _key(value: Any) -> tuple[str, int] | None:
    noun = next((noun for cls, noun in _NOUNS.items() if isinstance(value, cls)), None)
    needs_freeing = noun and value and value != MPI.GROUP_EMPTY and not getattr(value, "is_predefined", False)
    return (noun, value.handle) if noun and needs_freeing else None
