"""Making groups, and translating their ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from refcomm import ops
from refcomm.config import Timeout, backends_by_device, seconds
from refcomm.core import hints
from refcomm.core.group import Group
from refcomm.core.point_to_point import NO_PEER
from refcomm.runtime.world import NON_GROUP_MEMBER, GroupLike, ProcessGroup, current, member, resolve_rank, whole_number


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
    """Make a group of some of the world's ranks.

    Every rank of the world calls it with the same `ranks`, even one that is not among them. A group takes two MPI
    communicators, so MPICH allows about 1,000 groups at a time. `destroy_process_group(group)` gives them back.

    Args:
        ranks: The members' global ranks; by default all.
        timeout: How long a call on a new group may wait; by default the world's timeout.
        backend: As for `init_process_group`; by default the world's backend.
        pg_options: Accepted as in PyTorch, and has no effect.
        use_local_synchronization: Only the members need call. Lists that differ then show as a deadlock, and not as a
            mismatch.
        group_desc: A description for messages and records.
        device_id: Accepted as in PyTorch, and has no effect.
        sort_ranks: Number the members in the order of their global ranks. If false, the order is that of `ranks`.

    Returns:
        The group, or on a rank outside it `GroupMember.NON_GROUP_MEMBER`, on which calls do nothing.

    Raises:
        ValueError: `ranks` is empty, or has a rank twice or one that does not exist.
        CollectiveMismatchError: Ranks differ in `ranks` or `backend`.
        DistBackendError: MPI has run out of communicators, or UCC cannot be loaded.

    Examples:
        On 4 ranks:

        >>> odd = dist.new_group([1, 3])
        >>> x = np.array([rank])
        >>> dist.all_reduce(x, group=odd)
        >>> x
        array([0])  # rank 0
        array([4])  # rank 1
        array([2])  # rank 2
        array([4])  # rank 3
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
    """Make a group with the ranks and the order of an mpi4py communicator.

    Only the communicator's members call it. If they pass communicators that differ, that shows as a deadlock. Each
    call makes a new group, so keep the result. On this group, `MPI.PROC_NULL` as a peer means `NO_PEER`.

    Args:
        comm: An intracommunicator, such as a Cartesian one. It may be freed afterwards.

    Returns:
        The group, or `GroupMember.NON_GROUP_MEMBER` for `MPI.COMM_NULL`.

    Raises:
        TypeError: `comm` is not an intracommunicator.
        ValueError: `comm` has a process that is not in refcomm's world.

    Examples:
        On 4 ranks:

        >>> from mpi4py import MPI
        >>> grid = MPI.COMM_WORLD.Create_cart([2, 2])
        >>> column = dist.group_from_comm(grid.Sub([True, False]))
        >>> dist.get_process_group_ranks(column)
        [0, 2]  # rank 0
        [1, 3]  # rank 1
        [0, 2]  # rank 2
        [1, 3]  # rank 3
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
    """Split a group into subgroups of consecutive ranks, or into one for each host.

    Every member of `group` calls it, and no other rank.

    Args:
        group_size: The size of each subgroup. By default, each host's ranks form one.
        group: The group to split; by default the world.
        timeout: How long a call on a new group may wait; by default the world's timeout.
        backend: As for `init_process_group`; by default the world's backend.
        pg_options: Accepted as in PyTorch, and has no effect.
        group_desc: A description for messages and records.

    Returns:
        This rank's subgroup, and a list of all subgroups, in which the others are `GroupMember.NON_GROUP_MEMBER`.

    Raises:
        ValueError: `group_size` does not divide the group's size, or this rank is not a member of `group`.

    Examples:
        On 4 ranks:

        >>> pair, pairs = dist.new_subgroups(2)
        >>> dist.get_process_group_ranks(pair)
        [0, 1]  # rank 0
        [0, 1]  # rank 1
        [2, 3]  # rank 2
        [2, 3]  # rank 3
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
    """Make one group for each list of ranks.

    Every rank of the world calls it with the same lists.

    Args:
        ranks_per_subgroup_list: Lists of global ranks. A rank may be in one of them at most.
        timeout: How long a call on a new group may wait; by default the world's timeout.
        backend: As for `init_process_group`; by default the world's backend.
        pg_options: Accepted as in PyTorch, and has no effect.
        group_desc: A description for messages and records.

    Returns:
        This rank's subgroup or None, and a list of all, in which the others are `GroupMember.NON_GROUP_MEMBER`.

    Raises:
        ValueError: A list is empty, or a rank appears twice or does not exist.
        CollectiveMismatchError: Ranks differ in their lists or in `backend`.

    Examples:
        On 4 ranks:

        >>> own, _ = dist.new_subgroups_by_enumeration([[0, 3], [1]])
        >>> print(own and dist.get_process_group_ranks(own))
        [0, 3]  # rank 0
        [1]     # rank 1
        None    # rank 2
        [0, 3]  # rank 3
    """
    name = "ranks_per_subgroup_list"
    if not isinstance(ranks_per_subgroup_list, Iterable):
        raise ValueError(f"{name}: expected lists of ranks, got {ranks_per_subgroup_list!r}")
    parts = [_rank_list(ranks, f"{name}[{index}]") for index, ranks in enumerate(ranks_per_subgroup_list)]
    _rank_list([rank for part in parts for rank in part], name)
    return _subgroups(parts, timeout, backend, group_desc, local=False)


def get_backend(group: GroupLike = None) -> str:
    """Return the name of a group's backend.

    Args:
        group: The group; by default the world.

    Returns:
        The backend as it was given, in lower case.

    Raises:
        ValueError: This rank is not a member of the group.

    Examples:
        >>> dist.get_backend(dist.new_group(backend="mpi"))
        'mpi'
    """
    return _own(group).backend


def get_group_rank(group: GroupLike, global_rank: int) -> int:
    """Translate a global rank into a rank in a group.

    Args:
        group: A group that this rank is a member of.
        global_rank: A member's global rank, or `NO_PEER`.

    Returns:
        The member's rank in the group. `NO_PEER` gives `NO_PEER`.

    Raises:
        ValueError: This rank or `global_rank` is not a member of the group.

    Examples:
        >>> backwards = dist.new_group([1, 0], sort_ranks=False)
        >>> dist.get_group_rank(backwards, rank)
        1  # rank 0
        0  # rank 1
    """
    target, rank = _own(group), whole_number(global_rank, "global_rank")
    return NO_PEER if rank in target.no_peers else resolve_rank(target, "global_rank", rank, None)


def get_global_rank(group: GroupLike, group_rank: int) -> int:
    """Translate a rank in a group into a global rank.

    Args:
        group: A group that this rank is a member of.
        group_rank: A rank in the group, or `NO_PEER`.

    Returns:
        The member's global rank. `NO_PEER` gives `NO_PEER`, and so does `MPI.PROC_NULL` where the group accepts it.

    Raises:
        ValueError: This rank is not a member of the group, or `group_rank` is out of range.

    Examples:
        On 4 ranks:

        >>> pair, _ = dist.new_subgroups(2)
        >>> dist.get_global_rank(pair, 0)
        0  # rank 0
        0  # rank 1
        2  # rank 2
        2  # rank 3
    """
    target, rank = _own(group), whole_number(group_rank, "group_rank")
    return NO_PEER if rank in target.no_peers else target.ranks[resolve_rank(target, "rank", None, rank)]


def get_process_group_ranks(group: GroupLike) -> list[int]:
    """List the members of a group.

    Args:
        group: A group that this rank is a member of, or None for the world.

    Returns:
        Their global ranks, in the order of their ranks in the group.

    Raises:
        ValueError: This rank is not a member of the group.

    Examples:
        >>> dist.get_process_group_ranks(dist.new_group([1, 0], sort_ranks=False))
        [1, 0]
    """
    return list(_own(group).ranks)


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
