"""The methods of PyTorch's optimizers and schedulers, which a replay calls instead of repeating their operations.

What they do depends on Python state that changes at each step: rates, step counts, and buffers made on first use.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any

from refcomm.api.dispatch import tracers
from refcomm.buffers.footprints import is_torch
from refcomm.commtensor import eager
from refcomm.commtensor.claims import claims, settle
from refcomm.commtensor.operations import Effect, Operation
from refcomm.commtensor.tensor import wrap
from refcomm.commtensor.trees import leaves
from refcomm.tracing.modules import package
from refcomm.tracing.watches import Watch
from refcomm.tracker.sites import user_line

# Each is a module, which the program may not have imported, and a class in it.
_OPTIMIZER = "torch.optim", "Optimizer"
_SCHEDULER = "torch.optim.lr_scheduler", "LRScheduler"
_MODULE = "torch.nn", "Module"
_METHODS = {_OPTIMIZER: ("step", "zero_grad"), _SCHEDULER: ("step",), _MODULE: ("zero_grad",)}


def _is(value: object, kind: tuple[str, str]) -> bool:
    return isinstance(value, getattr(sys.modules.get(kind[0]), kind[1], ()))


def methods(owner: object) -> tuple[str, ...]:
    return next((names for kind, names in _METHODS.items() if _is(owner, kind)), ())


def settings(owner: Any) -> list[Any]:
    """The objects and dicts in which its `step` looks for Python state."""
    if _is(owner, _SCHEDULER):
        return [owner]
    return [owner, *owner.param_groups] if _is(owner, _OPTIMIZER) else []


def tensors(owner: Any) -> list[Any]:
    """Those that its live methods use."""
    if _is(owner, _SCHEDULER):
        return [value for group in owner.optimizer.param_groups for value in group.values() if is_torch(value)]
    held = owner.parameters() if _is(owner, _MODULE) else leaves([owner.param_groups, list(owner.state.values())])
    found = list(filter(is_torch, held))
    return [*found, *(tensor.grad for tensor in found if tensor.is_leaf and tensor.grad is not None)]


def instances(base: type) -> list[Any]:
    """All that exist in this process."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, base)}
    return [one for one in objects if type(one) in kinds]


def call(owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Like any other use of its tensors, it waits for the calls that are in its way."""
    for tensor in tensors(owner) if claims else ():
        settle(wrap(tensor), True)
    result = eager.run(Operation(name, getattr(owner, name), Effect.READS), args, kwargs)
    if result is not None:
        raise RuntimeError(
            f"trace: {type(owner).__name__}.{name} at {user_line()} returns a {type(result).__name__}, which a replay "
            "cannot hand to the function; call it outside"
        )


@contextlib.contextmanager
def recording(objects: Iterable[Any]) -> Iterator[None]:
    """Has the tracer record each live method of these objects as one node."""
    owners = list(filter(methods, objects))
    groups = _Groups([owner for owner in owners if _is(owner, _OPTIMIZER)])
    with contextlib.ExitStack() as undo:
        for owner in owners:
            own = vars(owner)
            for name in methods(owner):
                if name in own:
                    undo.callback(own.update, {name: own[name]})
                else:
                    undo.callback(own.pop, name)
                own[name] = _stand_in(owner, name, groups)
        if (optimizers := sys.modules.get("torch.optim.optimizer")) is not None:
            refuse = functools.partial(_refuse_unseen_step, instances(optimizers.Optimizer))
            undo.callback(optimizers.register_optimizer_step_pre_hook(refuse).remove)
        yield
        groups.refuse_changes()


class _Groups:
    """The optimizers' `param_groups`, as the latest live call has left them."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._optimizers = optimizers
        self.note()

    def note(self) -> None:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        self._watches = [Watch(group.copy, "the optimizer's {!r}".format) for group in groups]

    def refuse_changes(self) -> None:
        for watch in self._watches:
            for change in watch.changes():
                raise RuntimeError(
                    f"trace: {watch.describe(*change)} while the function ran, which a replay would not repeat; "
                    "set it outside the function, or with one of PyTorch's schedulers"
                )


def _stand_in(owner: Any, name: str, groups: _Groups) -> Callable[..., Any]:
    method = getattr(owner, name)

    @functools.wraps(method)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if (tracer := tracers.get(get_ident())) is None:
            return method(*args, **kwargs)
        loss = None
        if closure := next(filter(callable, [*args, *kwargs.values()]), None):
            loss, args, kwargs = _evaluate(closure, owner, name), (), {}
        groups.refuse_changes()
        tracer.call_live(owner, name, args, kwargs)
        groups.note()
        return loss

    return stand_in


def _evaluate(closure: Callable[[], Any], owner: Any, name: str) -> Any:
    """Those of PyTorch's optimizers that can do without a closure call it once, first, and return its result."""
    method = getattr(type(owner), name)
    parameter = inspect.signature(method).parameters.get("closure")
    if package(method.__module__) != "torch" or parameter is None or parameter.default is not None:
        raise RuntimeError(
            f"trace: {type(owner).__name__}.{name} at {user_line()} decides when to call its closure, which a replay "
            "cannot follow; trace the closure, and give the graph to the optimizer"
        )
    with sys.modules["torch"].enable_grad():
        return closure()


def _refuse_unseen_step(older: list[Any], optimizer: Any, *_: object) -> None:
    """An optimizer that the function has just made starts afresh in each run, so its operations can be repeated."""
    if tracers.get(get_ident()) is not None and optimizer in older:
        raise RuntimeError(
            f"trace: {type(optimizer).__name__}.step at {user_line()} is called in a way that a replay cannot follow, "
            "such as from a library's object or through a saved method; write optimizer.step() in the function"
        )
