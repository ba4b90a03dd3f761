"""Starting and ending the world, and making groups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from refcomm import ops
from refcomm.api.gpus import warn_if_gpu_was_guessed
from refcomm.config import Timeout, backends_by_device, read_settings, seconds
from refcomm.core import hints
from refcomm.core.group import Group
from refcomm.core.point_to_point import NO_PEER
from refcomm.records.flight_recorder import to_dump
from refcomm.runtime.world import NON_GROUP_MEMBER, GroupLike, ProcessGroup, current, member, resolve_rank, whole_number


class _HasWorld(type):
    @property
    def WORLD(cls) -> ProcessGroup | None:
        """The group of all ranks, or None before `init_process_group`."""
        return current.handle


class group(metaclass=_HasWorld):
    """Holds `group.WORLD`."""


class GroupMember(metaclass=_HasWorld):
    """Holds `WORLD`, and `NON_GROUP_MEMBER`, which `new_group` returns to ranks outside the group."""

    NON_GROUP_MEMBER = NON_GROUP_MEMBER


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Timeout | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
    _ranks: list[int] | None = None,
    *,
    comm: Any = None,
) -> None:
    """Join the ranks that the launcher started, or those of the mpi4py communicator `comm`.

    A `rank` or `world_size` that is given must be MPI's. MPI does the rendezvous, so `init_method`, `store`,
    `group_name`, `pg_options` and `device_id` are accepted and have no effect.
    """
    settings = read_settings()
    if backend is not None:
        backends_by_device(backend)
        settings = replace(settings, backend=backend.lower())
    if timeout is not None:
        settings = replace(settings, timeout=seconds(timeout))
    if _ranks is not None:
        raise ValueError(f"_ranks: expected None, got {_ranks!r}; to choose or reorder ranks, pass comm")
    current.start(settings, comm, rank, world_size)
    warn_if_gpu_was_guessed()


def destroy_process_group(group: GroupLike = None) -> None:
    """Leave a group, or the world and all of its groups, once this rank's collectives and sends on it have ended."""
    target = member(group)
    runtime = current.require()
    if target is runtime.world:
        current.stop()
    elif target is not None:
        runtime.ensure_usable_here()
        runtime.destroy_group(target)


def is_initialized() -> bool:
    """Whether `init_process_group` has been called, and the world not destroyed since."""
    return current.runtime is not None


def get_rank(group: GroupLike = None) -> int:
    """This process's rank in the group, or -1 if it is not a member."""
    target = member(group)
    return -1 if target is None else target.rank


def get_world_size(group: GroupLike = None) -> int:
    """The number of ranks in the group, or -1 if this process is not a member."""
    target = member(group)
    return -1 if target is None else target.size


def get_local_rank() -> int:
    """This process's number among the world's ranks on its host."""
    return current.require().local_rank


def get_backend(group: GroupLike = None) -> str:
    """The group's backend, as it was given."""
    return _own(group).backend


def get_group_rank(group: GroupLike, global_rank: int) -> int:
    """The rank in `group` of a global rank. `NO_PEER` stays what it is."""
    target, rank = _own(group), whole_number(global_rank, "global_rank")
    return NO_PEER if rank in target.no_peers else resolve_rank(target, "global_rank", rank, None)


def get_global_rank(group: GroupLike, group_rank: int) -> int:
    """The global rank of a rank in `group`. `NO_PEER` stays what it is."""
    target, rank = _own(group), whole_number(group_rank, "group_rank")
    return NO_PEER if rank in target.no_peers else target.ranks[resolve_rank(target, "rank", None, rank)]


def get_process_group_ranks(group: GroupLike) -> list[int]:
    """The group's global ranks, in the order of their group ranks."""
    return list(_own(group).ranks)


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
    sort_ranks: bool = True,
) -> ProcessGroup | int:
    """Make a group of some global ranks. Others get `GroupMember.NON_GROUP_MEMBER`, on which calls do nothing.

    Every rank of the world must make this call, with the same `ranks`; with `use_local_synchronization`, only
    the members must. `timeout` and `backend` default to the world's.
    """
    runtime = current.require()
    members = runtime.world.ranks if ranks is None else _rank_list(ranks, "ranks")
    limit = runtime.settings.timeout if timeout is None else seconds(timeout)
    backends_by_device(runtime.world.backend if backend is None else backend)
    if group_desc is not None and not isinstance(group_desc, str):
        raise TypeError(f"group_desc: expected a str or None, got {group_desc!r}")
    runtime.ensure_usable_here()
    made = runtime.new_group(
        tuple(sorted(members) if sort_ranks else members),
        limit,
        (backend or runtime.world.backend).lower(),
        group_desc or "undefined",
        use_local_synchronization,
    )
    return NON_GROUP_MEMBER if made is None else ProcessGroup(made)


def group_from_comm(comm: Any) -> ProcessGroup | int:
    """Make a group with the ranks and the order of an mpi4py communicator. Only its members make this call.

    `MPI.COMM_NULL` gives `GroupMember.NON_GROUP_MEMBER`. On this group, `MPI.PROC_NULL` as a peer means `NO_PEER`.
    The group does not depend on `comm`, which may be freed.
    """
    runtime = current.require()
    runtime.ensure_usable_here()
    if not (ranks := runtime.global_ranks(comm)):
        return NON_GROUP_MEMBER
    desc = comm.Get_name() or "undefined"
    made = runtime.new_group(ranks, runtime.settings.timeout, runtime.world.backend, desc, True, ops.GROUP_FROM_COMM)
    assert made is not None
    made.accept_proc_null()
    return ProcessGroup(made)


def new_subgroups(
    group_size: int | None = None,
    group: GroupLike = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | int | None, list[ProcessGroup | int]]:
    """Split `group` into runs of `group_size` ranks, or by host. Returns this rank's subgroup, and all of them.

    Only the members of `group` make this call.
    """
    parent = _own(group)
    ranks, hosts = list(parent.ranks), current.require().hosts
    if group_size is None:
        parts = [
            [rank for rank in ranks if hosts[rank] == host] for host in dict.fromkeys(hosts[rank] for rank in ranks)
        ]
    else:
        size = whole_number(group_size, "group_size", "a size")
        if size <= 0 or len(ranks) % size:
            raise ValueError(f"group_size: expected a divisor of the group's size {len(ranks)}, got {size}")
        parts = [ranks[start : start + size] for start in range(0, len(ranks), size)]
    return _subgroups(parts, timeout, backend, group_desc, local=parent.size < len(hosts))


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Iterable[Iterable[int]],
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | int | None, list[ProcessGroup | int]]:
    """Make one group for each list of ranks. Returns this rank's subgroup (or None), and all of them."""
    name = "ranks_per_subgroup_list"
    if not isinstance(ranks_per_subgroup_list, Iterable):
        raise ValueError(f"{name}: expected lists of ranks, got {ranks_per_subgroup_list!r}")
    parts = [_rank_list(ranks, f"{name}[{index}]") for index, ranks in enumerate(ranks_per_subgroup_list)]
    _rank_list([rank for part in parts for rank in part], name)
    return _subgroups(parts, timeout, backend, group_desc, local=False)


def dump_trace() -> dict[str, Any]:
    """This rank's record of its latest calls, in the shape of PyTorch's flight recorder."""
    runtime = current.require()
    if runtime.is_forked:
        runtime.ensure_usable_here()
    return to_dump(runtime.tracker.read(whole=True))


def _subgroups(
    parts: list[list[int]], timeout: Timeout | None, backend: str | None, desc: str | None, local: bool
) -> tuple[ProcessGroup | int | None, list[ProcessGroup | int]]:
    made = [new_group(part, timeout, backend, use_local_synchronization=local, group_desc=desc) for part in parts]
    return next((one for one in made if isinstance(one, ProcessGroup)), None), made


def _own(group: GroupLike) -> Group:
    target = member(group)
    if target is None:
        raise ValueError("group: expected a group that this rank is a member of, got NON_GROUP_MEMBER")
    return target


def _rank_list(ranks: Any, name: str) -> list[int]:
    if not isinstance(ranks, Iterable):
        raise TypeError(f"{name}: expected a list of ranks, got {hints.described(ranks)}")
    members, size = [whole_number(rank, name) for rank in ranks], current.require().world.size
    if not members:
        raise ValueError(f"{name}: expected at least one rank, got none")
    for rank, times in Counter(members).items():
        if not 0 <= rank < size:
            raise ValueError(f"{name}: expected ranks from 0 to {size - 1}, got {rank}")
        if times > 1:
            raise ValueError(f"{name}: expected each rank once, got {rank} {times} times")
    return members
