"""Starting and ending the world, and this rank's place and record in it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from refcomm.api.gpus import warn_if_gpu_was_guessed
from refcomm.config import Timeout, backends_by_device, read_settings, seconds
from refcomm.records.flight_recorder import to_dump
from refcomm.runtime.world import NON_GROUP_MEMBER, GroupLike, ProcessGroup, current, member


class _HasWorld(type):
    @property
    def WORLD(cls) -> ProcessGroup | None:
        """The group of all ranks, or None before `init_process_group`."""
        return current.handle


class group(metaclass=_HasWorld):
    """Holds the group of all ranks.

    Attributes:
        WORLD (ProcessGroup | None): The group of all ranks, or None before `init_process_group`.

    Examples:
        >>> dist.group.WORLD.size()
        2
    """


class GroupMember(metaclass=_HasWorld):
    """Holds the two special values of a `group` argument.

    Attributes:
        WORLD (ProcessGroup | None): The same as `group.WORLD`.
        NON_GROUP_MEMBER (int): What `new_group` returns to a rank outside the group. Calls on it do nothing.

    Examples:
        >>> dist.new_group([0]) == dist.GroupMember.NON_GROUP_MEMBER
        False  # rank 0
        True   # rank 1
    """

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
    """Start refcomm, and form the world: the group of all ranks that the launcher started.

    Every rank calls it. Without a launcher, there is one rank. refcomm works on copies of the MPI communicator, so its
    traffic never mixes with the program's own. It can be called again after `destroy_process_group()`.

    Args:
        backend: `"mpi"`, `"ucc"`, or one for each device, as in `"cpu:mpi,cuda:ucc"`. The default is
            `REFCOMM_BACKEND`, or else `"mpi"`.
        init_method: Has no effect, because MPI brings the ranks together.
        timeout: How long a call may wait. The default is `REFCOMM_TIMEOUT`, or else 1800 seconds.
        world_size: If given, it must be MPI's. A process that is meant to run alone under a launcher passes 1.
        rank: If given, it must be MPI's.
        store: Accepted as in PyTorch, and has no effect.
        group_name: Accepted as in PyTorch, and has no effect.
        pg_options: Accepted as in PyTorch, and has no effect.
        device_id: Accepted as in PyTorch, and has no effect.
        _ranks: Must be None. To choose or reorder ranks, pass `comm`.
        comm: An mpi4py intracommunicator whose ranks form the world, in place of `MPI.COMM_WORLD`.

    Raises:
        ValueError: refcomm is initialized already, `rank` or `world_size` is not MPI's, or `backend` or a `REFCOMM_`
            setting is invalid.
        DistBackendError: A launcher has started several processes and MPI sees each of them alone, MPI or UCC cannot
            be loaded, or ranks differ in a setting that must agree.
        DistTimeoutError: Some rank has not called it in time. If that rank has not even started MPI, refcomm cannot
            raise, and ends the job instead.

    Examples:
        >>> dist.destroy_process_group()  # The examples start with a world.
        >>> dist.init_process_group(timeout=600)
        >>> dist.get_rank(), dist.get_world_size()
        (0, 2)  # rank 0
        (1, 2)  # rank 1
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
    """Leave a group, or leave the world and all of its groups.

    It first waits for this rank's pending collectives and sends there. Destroying a group gives back its two MPI
    communicators and its shared memory. A program need not destroy the world before it exits.

    Args:
        group: The group to leave; by default the world.

    Raises:
        ValueError: refcomm is not initialized, or the group has been destroyed already.

    Examples:
        >>> pair = dist.new_group([0, 1])
        >>> dist.destroy_process_group(pair)
        >>> dist.barrier(pair)
        Traceback (most recent call last):
        ValueError: group: expected a live group, got group 1 (2 ranks), which has been destroyed
    """
    target = member(group)
    runtime = current.require()
    if target is runtime.world:
        current.stop()
    elif target is not None:
        runtime.ensure_usable_here()
        runtime.destroy_group(target)


def is_initialized() -> bool:
    """Tell whether the world exists.

    Returns:
        True from `init_process_group` until the world is destroyed.

    Examples:
        >>> dist.is_initialized()
        True
        >>> dist.destroy_process_group()
        >>> dist.is_initialized()
        False
    """
    return current.runtime is not None


def get_rank(group: GroupLike = None) -> int:
    """Return this process's rank in a group.

    Args:
        group: The group; by default the world.

    Returns:
        The rank, or -1 if this process is not a member.

    Examples:
        >>> dist.get_rank()
        0  # rank 0
        1  # rank 1
        >>> dist.get_rank(dist.new_group([1]))
        -1  # rank 0
        0   # rank 1
    """
    target = member(group)
    return -1 if target is None else target.rank


def get_world_size(group: GroupLike = None) -> int:
    """Return the number of ranks in a group.

    Args:
        group: The group; by default the world.

    Returns:
        The group's size, or -1 if this process is not a member.

    Examples:
        >>> dist.get_world_size()
        2
    """
    target = member(group)
    return -1 if target is None else target.size


def get_local_rank() -> int:
    """Return this process's number among the world's ranks on its host.

    Returns:
        The number of lower ranks on the same host.

    Examples:
        >>> dist.get_local_rank()  # Both ranks are on one host.
        0  # rank 0
        1  # rank 1
    """
    return current.require().local_rank


def dump_trace() -> dict[str, Any]:
    """Return this rank's record of its latest calls, in the shape of PyTorch's flight recorder.

    It involves no other rank. `REFCOMM_BUFFER_SIZE` sets how many calls are kept.

    Returns:
        A dict with the keys `version`, `pg_config`, `pg_status` and `entries`, which has a dict for each call.

    Examples:
        >>> dist.all_reduce(np.ones(3, np.float32), label="loss")
        >>> entry = dist.dump_trace()["entries"][-1]
        >>> entry["collective_seq_id"], entry["input_sizes"], entry["label"], entry["state"]
        (1, [[3]], 'loss', 'completed')
    """
    runtime = current.require()
    if runtime.is_forked:
        runtime.ensure_usable_here()
    return to_dump(runtime.tracker.read(whole=True))
