"""Follows the life of PyTorch's groups. It wraps what the public functions call, which may be imported already."""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from refcomm.config import Settings
from refcomm.integrations.torch import ddp
from refcomm.integrations.torch.frames import look_through_torch
from refcomm.integrations.torch.watch.exchange import RanksMissing, StoreExchange
from refcomm.integrations.torch.watch.groups import is_watched
from refcomm.integrations.torch.watch.kernels import Kernels
from refcomm.integrations.torch.watch.session import TorchSession, detach_in_child
from refcomm.integrations.torch.watch.verifier import VerifiedCalls
from refcomm.monitor.placement import find_placement, place_by_meeting
from refcomm.runtime.departures import departures
from refcomm.runtime.interception import run_settings
from refcomm.runtime.teardown import after_exit_handlers
from refcomm.tracker.exceptions import uncaught
from refcomm.tracker.log import say
from refcomm.watchdog.link import link

# Once every rank is known to have called init_process_group, one that stays away this long is not watched.
_PATIENCE = 20.0


class Watcher:
    def __init__(self) -> None:
        self._overrides: dict[str, str] = {}
        self._settings = Settings()
        self._kernels = Kernels()
        self._session: TorchSession | None = None
        self._is_installed = self._has_rendezvoused = False

    def start(self, overrides: dict[str, str], files: dict[str, int] | None = None) -> None:
        """`overrides` are settings, over any that were given before. `files` are those of the link to the monitor."""
        self._settings = run_settings(self._overrides | overrides)
        self._overrides |= overrides
        if files:
            link.join(self._settings, files)
        if not self._is_installed:
            self._is_installed = True
            self._install()
            if dist.is_initialized():
                self._adopt(dist.group.WORLD)

    def _install(self) -> None:
        look_through_torch()
        c10d.rendezvous = self._wrap_rendezvous(c10d.rendezvous)
        c10d._new_process_group_helper = self._wrap_creation(c10d._new_process_group_helper)
        _before(c10d, "_unregister_all_process_groups", lambda: self._leave("called destroy_process_group()"))
        _before(c10d, "_unregister_process_group", self._close_group)
        after_exit_handlers(self._at_exit)
        departures.before_hard_exit = self._leave
        os.register_at_fork(after_in_child=self._in_child)

    def _starting(self, rank: int, size: int, address: str) -> contextlib.AbstractContextManager[None]:
        """Have the monitor watch the start-up, so that a rank that never comes is named."""
        placement = find_placement()
        if (placement.rank, placement.size) != (rank, size):
            parent = multiprocessing.parent_process()
            placement = place_by_meeting(rank, size, address, (parent and parent.pid) or 0)
        link.join(self._settings, placement=placement)
        is_the_launch = (link.placement.rank, link.placement.size) == (rank, size)
        return link.starting("init_process_group", None if is_the_launch else str(link.placement.rank), raises=False)

    def _wrap_rendezvous(self, rendezvous: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        @functools.wraps(rendezvous)
        def watched(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
            results = rendezvous(url, rank, world_size, **options)
            given = ((rank, "RANK"), (world_size, "WORLD_SIZE"))
            numbers = [str(value) if value >= 0 else os.environ.get(name, "") for value, name in given]
            if not all(map(str.isdecimal, numbers)) or url.startswith("mpi:"):
                yield from results
                return
            address = f"{url.partition('?')[0]} {os.environ.get('MASTER_PORT') if url.startswith('env:') else ''}"
            with self._starting(int(numbers[0]), int(numbers[1]), address):
                result = next(results)
            # If it keeps the store, rank 0 has waited for all.
            self._has_rendezvoused = _rank_0_keeps_the_store()
            yield result

        return watched

    def _wrap_creation(self, create: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(create)

        @functools.wraps(create)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            asked = signature.bind(*arguments, **keywords).arguments
            proceed = functools.partial(create, *arguments, **keywords)
            backend, members, tag = str(asked["backend"]), asked["global_ranks_in_group"], asked.get("pg_tag")
            if not is_watched(backend):
                return proceed()
            if not members and not dist.is_initialized():
                return self._create_world(proceed, asked)
            if self._session is None or (tag and c10d._find_pg_by_ranks_and_tag(tag, members)):
                return proceed()
            return self._session.create_group(proceed, asked["group_name"], asked.get("group_desc"), members)

        return watched

    def _create_world(self, create: Callable[[], Any], asked: dict[str, Any]) -> Any:
        if asked["group_size"] < 1:
            say(f"warning: no call is tracked, because the {asked['backend']} backend gives its ranks no store.")
            return create()
        with self._starting(asked["group_rank"], asked["group_size"], _address_of(asked["store"])):
            made = create()
            self._begin(made[0], asked["store"], str(asked["backend"]), asked["timeout"])
        return made

    def _adopt(self, world: dist.ProcessGroup) -> None:
        backend, store = c10d._world.pg_map[world]
        if is_watched(backend):
            with self._starting(world.rank(), world.size(), _address_of(store)):
                timeout = c10d._get_default_timeout(backend)
                self._begin(world, store, str(backend), timeout, are_all_here=False)

    def _begin(
        self, world: dist.ProcessGroup, store: dist.Store, backend: str, timeout: timedelta, are_all_here: bool = True
    ) -> None:
        rank, has_rendezvoused, self._has_rendezvoused = world.rank(), self._has_rendezvoused, False
        # Gloo connects its ranks as it starts, and NCCL only at the first call.
        has_gloo = any(world._get_backend(device).name() == "gloo" for device in world._device_types)
        are_all_here &= has_gloo or (has_rendezvoused and rank == 0)
        exchange = StoreExchange(store, rank, world.size(), _PATIENCE if are_all_here else timeout.total_seconds())
        keeps_store = rank == 0 and _rank_0_keeps_the_store()
        try:
            self._session = TorchSession(exchange, self._settings, backend, timeout, keeps_store)
        except (RanksMissing, dist.DistError) as error:
            why = error.args or ("not every rank is watched. Call refcomm.torch.watch() on all of them",)
            say(f"warning: no call of rank {rank} is tracked: {why[0]}.")
            return
        self._session.open_world(world)
        self._kernels.install()
        ddp.follow(self._settings.verify, self._compare_replicas)
        self._kernels.calls = self._session.calls
        # A process of multiprocessing's may end without Python's exit handlers.
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=-100)

    def _compare_replicas(self, parameters: dict[str, Any], group: dist.ProcessGroup) -> None:
        if isinstance(self._kernels.calls, VerifiedCalls):
            self._kernels.calls.compare_replicas(parameters, group)

    def _close_group(self, name: str) -> None:
        if self._session:
            self._session.groups.close(name)

    def _leave(self, by: str, error: BaseException | None = None) -> None:
        session, self._session, self._kernels.calls = self._session, None, None
        if session is not None:
            session.leave(by, error)

    def _at_exit(self) -> None:
        error = uncaught() or sys.exc_info()[1]
        if isinstance(error, SystemExit):
            # mp.spawn catches a rank's exception, and exits.
            error = error.__context__ if error.code else None
        self._leave("exited", error)

    def _in_child(self) -> None:
        # Dropping the session would close the parent's connections.
        _inherited.append(self._session)
        self._session = self._kernels.calls = None
        detach_in_child()


def _before(module: object, name: str, hook: Callable[..., object]) -> None:
    function = getattr(module, name)

    def hooked(*arguments: Any) -> Any:
        hook(*arguments)
        return function(*arguments)

    setattr(module, name, hooked)


def _rank_0_keeps_the_store() -> bool:
    """Otherwise torchrun's agent does."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _address_of(store: dist.Store) -> str:
    inner = getattr(store, "_underlying_non_prefix_store", store)
    return str(getattr(inner, "port", None) or getattr(inner, "path", None) or os.getppid())


_inherited: list[TorchSession | None] = []
watcher = Watcher()
