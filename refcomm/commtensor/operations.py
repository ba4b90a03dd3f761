"""What an array operation does to its operands, as far as waiting is concerned.

Whatever is not listed here reads all its operands, and writes only to its `out`.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomm.commtensor.trees import leaves


class Effect(enum.Enum):
    # Needs no data.
    DESCRIBES = enum.auto()
    # Needs no data if it turns out to give views of its first operand.
    VIEWS = enum.auto()
    READS = enum.auto()
    # Changes its first operand.
    WRITES = enum.auto()
    # Hands out the memory of its first operand, which may then be written unseen.
    EXPORTS = enum.auto()


_DESCRIBING = """
    shape dtype ndim size itemsize nbytes strides flags device len result_type can_cast iscomplexobj isrealobj
    shares_memory may_share_memory dlpack_device dim ndimension numel nelement stride element_size storage_offset
    is_contiguous is_floating_point is_complex is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_leaf is_conj
    is_neg is_pinned get_device layout requires_grad grad_fn names is_signed is_same_size is_mps is_xpu is_xla
"""
# These take only the shape and the dtype of their first operand.
_IMITATING = "empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones new_full"
_VIEWING = """
    getitem T mT H mH real imag view reshape ravel transpose matrix_transpose permute_dims swapaxes moveaxis rollaxis
    squeeze expand_dims diagonal broadcast_to atleast_1d atleast_2d atleast_3d flip fliplr flipud rot90 split
    array_split hsplit vsplit dsplit unstack sliding_window_view getfield t permute movedim swapdims unsqueeze flatten
    unflatten view_as reshape_as expand expand_as narrow select chunk tensor_split split_with_sizes unbind unfold detach
    view_as_real view_as_complex adjoint
"""
_WRITING = "setitem copyto put putmask place put_along_axis fill_diagonal backward shuffle"
_WRITING_METHODS_OF_NUMPY = "fill sort partition resize itemset setfield byteswap"
_EXPORTING = """
    array dlpack buffer cuda_array_interface data base flat ctypes numpy data_ptr storage untyped_storage toDlpack
"""
_EFFECTS = {
    name: effect
    for names, effect in (
        (_DESCRIBING, Effect.DESCRIBES),
        (_VIEWING, Effect.VIEWS),
        (_WRITING, Effect.WRITES),
        (_EXPORTING, Effect.EXPORTS),
    )
    for name in names.split()
}
_OPERATORS = "add sub mul matmul div truediv floordiv mod pow lshift rshift and or xor"
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in _OPERATORS.split()}
# Python's and PyTorch's names for what NumPy calls otherwise.
_NUMPY_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "truediv": "divide", "div": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "neg": "negative", "pos": "positive", "abs": "absolute"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"cat": "concatenate", "clone": "copy", "clamp": "clip", "mm": "matmul", "unsqueeze": "expand_dims"},
    **{"T": "transpose", "permute": "transpose", "deepcopy": "copy"},
}
# Older NumPys give no signature for these.
_OUT_POSITIONS = {"dot": 2, "concatenate": 2}


@dataclass(frozen=True, slots=True)
class Operation:
    """`call` takes plain arrays. `out_at` is where among its positional arguments an output may stand."""

    name: str
    call: Callable[..., Any]
    effect: Effect
    out_at: int | None = None
    imitates: bool = False
    # Whether it may give other values each time.
    draws: bool = False

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The leaves of the arguments that are changed."""
        changed = [kwargs["out"]] if "out" in kwargs else []
        if self.out_at is not None and len(args) > self.out_at:
            changed.append(args[self.out_at])
        if self.effect is Effect.WRITES or (kwargs and self._is_switched_in_place(kwargs)):
            changed.append(first_operand(args, kwargs))
        return leaves(changed) if changed else changed

    def _is_switched_in_place(self, kwargs: dict[str, Any]) -> bool:
        if self.name == "nan_to_num":
            return not kwargs.get("copy", True)
        return bool(kwargs.get("inplace") or kwargs.get("overwrite_input"))


def first_operand(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return args[0]
    return next((kwargs[name] for name in ("dst", "a", "arr", "x", "input", "tensor", "self") if name in kwargs), None)


def describe(name: str, call: Callable[..., Any], *, numpy_method: bool = False, model: object = None) -> Operation:
    """`name` is the function's, method's or attribute's own. `model` has the parameters that `call` has."""
    bare = name.strip("_")
    effect = _EFFECTS.get(bare, Effect.READS)
    if name in _IN_PLACE_OPERATORS:
        bare, effect = bare[1:], Effect.WRITES
    elif name in _WRITING_METHODS_OF_NUMPY.split() if numpy_method else name[-1] == "_" and name[-2:] != "__":
        effect = Effect.WRITES
    elif name.startswith("__r") and f"__i{name[3:]}" in _IN_PLACE_OPERATORS:
        bare = bare[1:]
    if numpy_method and callable(getattr(np, name, None)):
        model = getattr(np, name)
    out_at = None if model is None else _out_position(name, model)
    return Operation(_NUMPY_NAMES.get(bare, bare), call, effect, out_at, bare in _IMITATING.split())


def _out_position(name: str, function: Any) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return _OUT_POSITIONS.get(name)
    positional = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return positional.index("out") if "out" in positional else None


class _Known(dict[Any, Operation]):
    """Descriptions, each made when it is first asked for."""

    def __init__(self, make: Callable[[Any], Operation]) -> None:
        self._make = make

    def __missing__(self, key: Any) -> Operation:
        # np.frompyfunc makes new ufuncs without end.
        if len(self) > 4096:
            self.clear()
        self[key] = operation = self._make(key)
        return operation


def _of_function(function: Any) -> Operation:
    name = getattr(function, "__name__", "call")
    if name in ("__get__", "__set__"):
        # How PyTorch presents the use of a tensor's attribute.
        descriptor = function.__self__
        attribute = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        return describe(attribute, function) if name == "__get__" else describe(f"set_{attribute}_", function)
    if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
        return Operation(name, functools.partial(_synchronously, function), Effect.WRITES, draws=True)
    return describe(name, function, model=function)


def _synchronously(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's Work stakes no claim, so a use after one of its asynchronous calls would not wait."""
    name = function.__name__
    if kwargs.get("async_op") or name in ("isend", "irecv"):
        raise TypeError(
            f"an asynchronous torch.distributed.{name} cannot be given a CommTensor, or be traced; "
            f"call refcomm.{name}, which takes the same arguments and groups"
        )
    return function(*args, **kwargs)


def _of_ufunc(key: tuple[np.ufunc, str]) -> Operation:
    ufunc, method = key
    if method == "__call__":
        return Operation(ufunc.__name__, ufunc, Effect.READS)
    effect = Effect.WRITES if method == "at" else Effect.READS
    return Operation(f"{ufunc.__name__}.{method}", getattr(ufunc, method), effect)


def _of_member(key: tuple[type, str]) -> Operation:
    kind, name = key
    if not is_method(kind, name):
        return describe(name, lambda array: getattr(array, name))

    def call(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    return describe(name, call, numpy_method=not hasattr(kind, "__torch_function__"))


def is_method(kind: type, name: str) -> bool:
    return callable(getattr(kind, name, None))


functions = _Known(_of_function)
ufuncs = _Known(_of_ufunc)
# By the array's type and the name of its method or attribute.
members = _Known(_of_member)
