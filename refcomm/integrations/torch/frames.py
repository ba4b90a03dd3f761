"""Keeps PyTorch's frames out of the user's line, and refcomm's out of PyTorch's compiler."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import typing_extensions
from torch.distributed.algorithms.join import Join

from refcomm.tracker import sites

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@functools.cache
def look_through_torch() -> None:
    # PyTorch's decorators put frames of these modules between its own.
    sites.look_through(TORCH_FOLDER, contextlib.__file__, warnings.__file__, typing_extensions.__file__)
    # A rank that has run out of inputs matches the others' training steps from there.
    sites.count_as_shadowing(Join.__exit__.__code__)


def hide_from_compiler(*functions: Callable[..., Any]) -> None:
    """torch.compile takes any Python that C++ calls, as DDP calls a group, for the model's.

    Its `disable` would import the whole compiler, and slow every call.
    """
    # An older PyTorch has no such switch, and all else works without it.
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, skip)
