"""The process's current world, and the handles by which a program names groups."""

from __future__ import annotations

import operator
import threading
from typing import TYPE_CHECKING, Any

from refcomm.config import Settings
from refcomm.core import hints
from refcomm.core.group import Group
from refcomm.core.point_to_point import NO_PEER
from refcomm.ranks import name_ranks
from refcomm.records.control_folder import noting_cause
from refcomm.runtime.launchers import refuse_split_world
from refcomm.runtime.lifecycle import Lifecycle
from refcomm.transports.startup import start_mpi
from refcomm.transports.ucc.binding import prepare_environment

if TYPE_CHECKING:
    from refcomm.runtime.runtime import Runtime

NON_GROUP_MEMBER = -100


class ProcessGroup:
    """A group of ranks, as `new_group` returns it to its members. Pass it as the `group` of any call.

    Examples:
        >>> backwards = dist.new_group([1, 0], group_desc="backwards", sort_ranks=False)
        >>> backwards.rank(), backwards.size(), backwards.group_name, backwards.group_desc
        (1, 2, '1', 'backwards')  # rank 0
        (0, 2, '1', 'backwards')  # rank 1
    """

    __slots__ = ("__weakref__", "_group")

    def __init__(self, group: Group) -> None:
        self._group = group

    def rank(self) -> int:
        """Return this process's rank in the group."""
        return self._group.rank

    def size(self) -> int:
        """Return the number of ranks in the group."""
        return self._group.size

    @property
    def group_name(self) -> str:
        """The group's name in messages and records. The world's is `"0"`."""
        return self._group.counters.name

    @property
    def group_desc(self) -> str:
        """The `group_desc` that the group was made with, or `"undefined"`. The world's is `"default_pg"`."""
        return self._group.counters.desc

    def __repr__(self) -> str:
        return f"<refcomm.ProcessGroup: {self._group.counters.about}>"


GroupLike = ProcessGroup | int | None


class _World:
    def __init__(self) -> None:
        self.runtime: Runtime | None = None
        self.group: Group | None = None
        self.handle: ProcessGroup | None = None
        self._lock = threading.Lock()
        self._lifecycle = Lifecycle()

    def start(self, settings: Settings, comm: Any, rank: int, world_size: int) -> None:
        with self._lock, noting_cause(settings.control):
            if self.runtime is not None:
                raise ValueError("init_process_group has already been called; call destroy_process_group first")
            if "ucc" in settings.backend:
                prepare_environment()
            with self._lifecycle.starting(settings, "init_process_group", comm):
                start_mpi()
                refuse_split_world(comm, rank, world_size)
                self._lifecycle.watch_process()
                # These import mpi4py.MPI, which `import refcomm` must not.
                from refcomm.runtime.launch import launch
                from refcomm.runtime.runtime import Runtime

                runtime = Runtime(launch(comm, settings, rank, world_size), settings)
            self._lifecycle.adopt(runtime)
            self.runtime, self.group, self.handle = runtime, runtime.world, ProcessGroup(runtime.world)

    def stop(self) -> None:
        runtime = self.require()
        if not runtime.is_forked:
            self._lifecycle.finish(runtime, "called destroy_process_group()")
        self.runtime = self.group = self.handle = None

    def require(self) -> Runtime:
        if self.runtime is None:
            raise ValueError("the default process group has not been initialized; call init_process_group first")
        return self.runtime


current = _World()


def member(group: GroupLike) -> Group | None:
    """The group that an argument names, or None if this rank is not in it."""
    runtime = current.runtime or current.require()
    if group is None:
        return runtime.world
    if isinstance(group, ProcessGroup):
        if group._group.counters.closed or group._group.context is not runtime:
            raise ValueError(
                f"group: expected a live group, got {group._group.counters.about}, which has been destroyed"
            )
        return group._group
    if isinstance(group, int) and group == NON_GROUP_MEMBER:
        return None
    # A group of the PyTorch backend.
    if isinstance(inner := getattr(group, "_refcomm_group", None), ProcessGroup):
        return member(inner)
    raise TypeError(f"group: expected a group from new_group, or None for the world, got {hints.described(group)}")


def whole_number(value: Any, name: str, what: str = "a rank") -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name}: expected {what} as a whole number, got {value!r}")


def resolve_rank(group: Group, name: str, global_rank: Any, group_rank: Any, default: int | None = None) -> int:
    """The group rank that `src` or `group_src` (or the like) names. `default` is a global rank."""
    if group_rank is not None:
        if global_rank is not None:
            raise ValueError(f"{name}: expected either {name} or group_{name}, got both")
        rank = whole_number(group_rank, f"group_{name}")
        if not 0 <= rank < group.size:
            raise ValueError(f"group_{name}: expected a rank from 0 to {group.size - 1}, got {_shown(rank)}")
        return rank
    if global_rank is None and default is None:
        raise ValueError(f"{name}: expected either {name} or group_{name}, got neither")
    rank = (
        global_rank if type(global_rank) is int else whole_number(default if global_rank is None else global_rank, name)
    )
    if rank not in group.group_ranks:
        members = f"group {group.counters.name} ({name_ranks(group.ranks)})"
        raise ValueError(f"{name}: expected a global rank in {members}, got {_shown(rank)}")
    return group.group_ranks[rank]


def resolve_peer(group: Group, name: str, global_rank: Any, group_rank: Any) -> int:
    """As `resolve_rank`, for a message, whose peer may also be `NO_PEER`."""
    if (global_rank is None) != (group_rank is None):
        shown, given = (name, global_rank) if group_rank is None else (f"group_{name}", group_rank)
        if (rank := whole_number(given, shown)) in group.no_peers:
            return NO_PEER
        if rank < 0:
            raise ValueError(
                f"{shown}: expected a rank, got {rank}; for no peer, pass refcomm.NO_PEER, or MPI.PROC_NULL along with "
                "a group from group_from_comm. A receive from any rank takes None"
            )
    return resolve_rank(group, name, global_rank, group_rank)


def _shown(rank: int) -> str:
    return "NO_PEER, which only point-to-point calls take" if rank == NO_PEER else str(rank)
