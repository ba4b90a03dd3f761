"""Follows DDP models for two checks: `finite` names their parameters, and `replicas` compares them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from refcomm.integrations.torch.frames import hide_from_compiler
from refcomm.verify import pytorch

# Given a model's parameters by name, and its group.
Comparer = Callable[[dict[str, Any], ProcessGroup], None]

LABEL = "DDP's parameters"
# Each backend's, if it checks replicas.
comparers: list[Comparer] = []
# For each model: its synchronised backward passes so far, and the last of them.
_steps: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()


def follow(checks: frozenset[str], compare: Comparer) -> None:
    """`compare` is to do nothing on a group that is not its own."""
    if "finite" in checks:
        pytorch.follow_scalers()
    if "replicas" in checks and compare not in comparers:
        comparers.append(compare)
    if checks & {"finite", "replicas"}:
        _wrap_forward()


def is_due(step: int) -> bool:
    """Most drift starts at once, and hashing a model at every step would be slow."""
    return step % (1 if step <= 10 else 10 if step <= 100 else 50) == 0


@functools.cache
def _wrap_forward() -> None:
    original = DistributedDataParallel._post_forward

    @functools.wraps(original)
    def post_forward(model: Any, output: Any) -> Any:
        output = original(model, output)
        _note_forward(model, output)
        return output

    hide_from_compiler(post_forward, _note_forward, _on_backward, _compare)
    DistributedDataParallel._post_forward = post_forward


def _note_forward(model: Any, output: Any) -> None:
    """A rank may run a forward pass alone, but a backward pass that reduces gradients is one that all ranks make."""
    pytorch.models.add(model)
    # Under Join, some ranks have stopped training.
    if comparers and torch.is_grad_enabled() and model.require_backward_grad_sync and not model._join_config.enable:
        for tensor in tree_leaves(vars(output) if dataclasses.is_dataclass(output) else output):
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(_on_backward, model))


def _on_backward(model: Any, gradient: Any) -> None:
    (step, last), task = _steps.get(model, (0, -1)), torch._C._current_graph_task_id()
    # `torch.autograd.grad` reduces nothing.
    if task != last and torch.autograd._is_checkpoint_valid():
        _steps[model] = step + 1, task
        if is_due(step + 1):
            # Twice, so as to come after DDP's own callback, which waits for its calls.
            later = torch.autograd.Variable._execution_engine.queue_callback
            later(lambda: later(lambda: _compare(model)))


def _compare(model: Any) -> None:
    named = model.module.named_parameters()
    own = {
        name: value
        for name, value in named
        if name not in model.parameters_to_ignore and type(value) is torch.nn.Parameter
    }
    for compare in comparers:
        compare(own, model.process_group)
