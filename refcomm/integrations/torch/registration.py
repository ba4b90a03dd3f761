"""Tells torch.distributed about the backend, and makes a refcomm group for each group that it asks for."""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.constants import default_pg_timeout

import refcomm
from refcomm.config import read_settings
from refcomm.core.group import Group
from refcomm.integrations.torch import ddp, errors
from refcomm.integrations.torch.frames import hide_from_compiler, look_through_torch
from refcomm.integrations.torch.group import NAME, TorchGroup
from refcomm.integrations.torch.store import MpiStore
from refcomm.integrations.torch.work import TorchFuture, TorchWork
from refcomm.runtime.launchers import refuse_split_world
from refcomm.runtime.world import current, member
from refcomm.tracker.log import say

# Groups that have been made ahead of PyTorch's call of the factory: by name, or under None from the rendezvous.
_prepared: dict[str | None, Group | None] = {}
# The variables that an earlier world has set, which a later one may set anew.
_exported: dict[str, str] = {}


def register() -> None:
    errors.install()
    look_through_torch()
    for kind in (TorchGroup, TorchWork, TorchFuture, MpiStore):
        hide_from_compiler(*filter(inspect.isfunction, vars(kind).values()))
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    dist.register_rendezvous_handler("mpi", _rendezvous)
    distributed_c10d._new_process_group_helper = _preparing(distributed_c10d._new_process_group_helper)


def _rendezvous(url: str, timeout: timedelta = default_pg_timeout, **_: object) -> Iterator[tuple[MpiStore, int, int]]:
    given = {name: int(values[0]) for name, values in parse_qs(urlparse(url).query).items()}
    world = _prepared[None] = _open_world(timeout, given.get("rank", -1), given.get("world_size", -1))
    _export_ranks(world)
    if world.size == 1 and "world_size" not in given and multiprocessing.parent_process():
        say(
            "warning: this process was started by multiprocessing, so it is a world of one. If it was meant to be one "
            "of several ranks, start them with mpiexec or srun; if not, pass world_size=1."
        )
    yield MpiStore(world), world.rank, world.size


def _export_ranks(world: Group) -> None:
    """Trainer and Accelerate look for torchrun's variables, and silently train alone without them."""
    runtime = current.require()
    local_size = runtime.hosts.count(runtime.hosts[runtime.rank])
    values = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": runtime.local_rank,
        "LOCAL_WORLD_SIZE": local_size,
    }
    for name, value in values.items():
        if os.environ.get(name, "") in ("", _exported.get(name)):
            os.environ[name] = _exported[name] = str(value)


def _create(options: Any, backend_options: object) -> TorchGroup:
    group = _prepared.pop(options.group_id)
    assert group is not None
    ddp.follow(group.context.settings.verify, _compare_replicas)
    return TorchGroup(group, options.store)


def _compare_replicas(parameters: dict[str, Any], group: Any) -> None:
    if isinstance(group, TorchGroup):
        refcomm.assert_replicated(parameters, group._refcomm_group, label=ddp.LABEL)


def _preparing(helper: Callable[..., Any]) -> Callable[..., Any]:
    """A backend's factory is reached only by a group's members, and checking `new_group` takes every rank."""
    signature = inspect.signature(helper)

    @functools.wraps(helper)
    def prepare_then_create(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        met = _prepared.pop(None, None)
        if _is_ours(str(call.arguments["backend"])):
            _prepared[call.arguments["group_name"]] = _make_group(call.arguments, met)
        try:
            return helper(*arguments, **keywords)
        finally:
            _prepared.clear()

    return prepare_then_create


def _is_ours(backend: str) -> bool:
    libraries = {part.rpartition(":")[2] for part in backend.lower().split(",")}
    if NAME in libraries and len(libraries) > 1:
        raise ValueError(
            f'backend: expected "{NAME}" alone, got {backend!r}; REFCOMM_BACKEND chooses a library for each device'
        )
    return NAME in libraries


def _make_group(request: dict[str, Any], met: Group | None) -> Group | None:
    ranks, timeout, tag = request["global_ranks_in_group"], request["timeout"], request["pg_tag"]
    if not ranks:
        return met or _open_world(timeout, request["group_rank"], request["group_size"])
    if tag and distributed_c10d._find_pg_by_ranks_and_tag(tag, ranks):
        return None
    # PyTorch numbers the groups that all ranks make together, and names the others by a long hash.
    local = bool(tag) or len(request["group_name"]) > 16
    if current.runtime is None:
        if local and len(ranks) < dist.get_world_size():
            raise ValueError(
                f'the first "{NAME}" group of a job on another backend needs all ranks, to start MPI; '
                'leave out use_local_synchronization, or use init_method="mpi://"'
            )
        _open_world(default_pg_timeout, dist.get_rank(), dist.get_world_size())
    local = local or _asked_by_torch()
    made = refcomm.new_group(
        ranks, _seconds(timeout), use_local_synchronization=local, group_desc=request["group_desc"], sort_ranks=False
    )
    return member(made)


def _asked_by_torch() -> bool:
    """PyTorch itself gives `new_group` lists that differ from rank to rank, as in `new_subgroups` of a subgroup."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_group_with_tag":
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name in ("_new_group_with_tag", "new_group", "wrapper"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(os.path.dirname(dist.__file__))


def _open_world(timeout: timedelta, rank: int, size: int) -> Group:
    """refcomm's world, or a group of all its ranks if the program has started it already."""
    if current.runtime is None:
        refcomm.init_process_group(timeout=_seconds(timeout), rank=rank, world_size=size)
        return current.require().world
    world = current.runtime.world
    for name, given, actual in (("rank", rank, world.rank), ("world_size", size, world.size)):
        if given not in (-1, actual):
            refuse_split_world(None, rank, size)
            raise ValueError(f"{name}: expected {actual}, as in refcomm's world, got {given}")
    group = member(refcomm.new_group(timeout=_seconds(timeout), group_desc="torch"))
    assert group is not None
    return group


def _seconds(timeout: timedelta) -> float:
    # By identity, so that a program that asks for 30 minutes gets them.
    return read_settings().timeout if timeout is default_pg_timeout else timeout.total_seconds()
