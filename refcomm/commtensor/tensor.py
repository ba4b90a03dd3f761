"""CommTensor: every way in which Python, NumPy and PyTorch reach an array's data, each led to `apply`."""

from __future__ import annotations

import copy
import math
import operator
import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from refcomm.api.dispatch import tracers
from refcomm.buffers.footprints import is_torch
from refcomm.commtensor import arrays
from refcomm.commtensor.apply import apply
from refcomm.commtensor.claims import Handle, claims, is_clear, is_traced, obstacles, settle
from refcomm.commtensor.eager import PLAIN, wrapped_views
from refcomm.commtensor.operations import Effect, Operation, describe, functions, is_method, members, ufuncs

_Method = Callable[..., Any]
_NONE: dict[str, Any] = {}
_learnt: set[type] = set()


def _forward(name: str, call: _Method) -> _Method:
    return _calling(describe(f"__{name}__", call))


def _calling(op: Operation) -> _Method:
    """A method. With plain arguments and nothing pending on its array, it needs none of what `apply` looks for."""
    call, views, writes = op.call, op.effect is Effect.VIEWS, op.effect is Effect.WRITES

    def method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        if tracers or kwargs or not PLAIN.issuperset(map(type, args)) or (claims and not is_clear(self)):
            return apply(op, (self, *args), kwargs)
        array = self._array
        result = call(array, *args)
        if views:
            return wrapped_views(self, result)
        return self if writes and result is array else result

    return method


def _binary(name: str, call: _Method) -> _Method:
    """An operator that only reads. Its usual operands need none of what `apply` looks for."""
    op = describe(f"__{name}__", call)

    def method(self: Handle, other: Any) -> Any:
        wrapped = isinstance(other, Handle)
        if tracers or not (wrapped or type(other) in PLAIN):
            return apply(op, (self, other), _NONE)
        if claims:
            settle(self, False)
            if wrapped:
                settle(other, False)
        return call(self._array, other._array if wrapped else other)

    return method


def _reflected(name: str, call: _Method) -> _Method:
    op = describe(f"__{name}__", call)

    def method(self: Handle, other: Any) -> Any:
        if tracers or type(other) not in PLAIN:
            return apply(op, (other, self), _NONE)
        if claims:
            settle(self, False)
        return call(other, self._array)

    return method


def _arithmetic(name: str) -> tuple[_Method, _Method, _Method]:
    """An operator, its reflection, and its form in place."""
    call, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    return _binary(name, call), _reflected(name, call), _forward(f"i{name}", in_place)


def _member(name: str) -> Callable[[Handle], Any]:
    """Gets the array's attribute or method of this name."""
    methods: dict[type, _Method] = {}

    def get(self: Handle) -> Any:
        kind = type(self._array)
        if kind not in methods:
            if not is_method(kind, name):
                return apply(members[kind, name], (self,), _NONE) if hasattr(kind, name) else getattr(self._array, name)
            methods[kind] = _calling(members[kind, name])
        return MethodType(methods[kind], self)

    return get


def _attribute(name: str) -> Any:
    """An attribute that can be assigned to."""
    assign = describe(f"set_{name}_", lambda array, value: setattr(array, name, value))

    def read(self: Handle) -> Any:
        return apply(members[type(self._array), name], (self,), _NONE)

    def write(self: Handle, value: Any) -> None:
        apply(assign, (self, value), _NONE)
        self._readable = self._writable = -1

    return property(read, write)


def _as_numpy(array: Any, dtype: Any, copy: bool | None) -> Any:
    return np.asarray(array, dtype) if copy is None else np.array(array, dtype, copy=copy)


_AS_NUMPY = Operation("asarray", _as_numpy, Effect.EXPORTS)
_ROWS, _ELEMENTS = Operation("iter", iter, Effect.EXPORTS), Operation("iter", iter, Effect.READS)
_PICKLE = Operation("pickle", lambda array: (operator.getitem, ([arrays.clone(array)], 0)), Effect.READS)
_GET_ITEM = describe("__getitem__", operator.getitem)
_FORMAT, _HASH = describe("format", format), describe("hash", hash)
_COPY = describe("copy", lambda array: array.clone() if is_torch(array) else copy.copy(array))
_DEEP_COPY = describe("copy", copy.deepcopy)


class CommTensor(Handle):
    """Wraps an array, without copying it, so that the first use of its data waits for the calls that are using it.

    Pass it to an asynchronous call in place of the array, and leave out `wait()`. It has the array's attributes,
    methods and operators. Those that read the data wait, and give plain values. Its shape, dtype and `repr` do not
    wait, and nor do its views, which are CommTensors too. A call that has failed raises its error at the use.

    Args:
        array: A NumPy, PyTorch or CuPy array, or another CommTensor.

    Raises:
        TypeError: `array` is anything else.

    Examples:
        >>> x = dist.CommTensor(np.array([1, 2]) * 10**rank)
        >>> work = dist.all_reduce(x, async_op=True)
        >>> x.shape  # This does not wait.
        (2,)
        >>> x + 100  # This does.
        array([111, 122])
    """

    __slots__ = ()

    def __init__(self, array: Any) -> None:
        self._root = self._value = None
        self._readable = self._writable = -1
        if isinstance(array, Handle):
            self._array, self._value = array._array, array._value
            self._root = array if array._root is None else array._root
        elif type(array) is ndarray or arrays.is_array(array):
            self._array = array
            if type(array) not in _learnt:
                _learn(type(array))
            if tracers and (tracer := tracers.get(get_ident())) is not None:
                tracer.adopt(self)
        else:
            raise TypeError(f"array: expected a NumPy, PyTorch or CuPy array, got {type(array).__name__}")

    def __repr__(self) -> str:
        pending = {claim.call.signature.spec.op: claim.call.error for claim in obstacles(self, True)}
        states = "".join(f", {op} {'pending' if error is None else 'failed'}" for op, error in pending.items())
        return f"CommTensor({arrays.form(self._array)}{states})"

    def __str__(self) -> str:
        return repr(self) if is_traced(self) else str(apply(_FORMAT, (self, ""), _NONE))

    def __format__(self, spec: str) -> str:
        return str(apply(_FORMAT, (self, spec), _NONE) if spec else self)

    if TYPE_CHECKING:
        # The array's own attributes are added by `_learn`.
        def __getattr__(self, name: str) -> Any: ...

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A traced function must take the branches that it takes on arrays. PyTorch's C++ would trust the claim."""
        if tracers and tracers.get(get_ident()) is not None and not is_torch(self._array):
            return type(self._array)
        return type(self)

    def __getitem__(self, key: Any) -> Any:
        array, kind = self._array, type(key)
        if type(array) is ndarray and not tracers:
            if kind is slice and type(key.start) in PLAIN and type(key.stop) in PLAIN and type(key.step) in PLAIN:
                return self._wrap(array[key])
            if kind is int and array.ndim > 1:
                return self._wrap(array[key])
            if kind is int and (not claims or is_clear(self)):
                return array[key]
        return apply(_GET_ITEM, (self, key), _NONE)

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._array) if not name.startswith("_")]

    def __iter__(self) -> Iterator[Any]:
        if tracers and tracers.get(get_ident()) is not None:
            return (self[index] for index in range(len(self)))
        gives_views = self._array.ndim > 1 or not isinstance(self._array, ndarray)
        rows: Iterator[Any] = apply(_ROWS if gives_views else _ELEMENTS, (self,), _NONE)
        return rows

    def __hash__(self) -> int:
        return id(self._array) if is_torch(self._array) else int(apply(_HASH, (self,), _NONE))

    def __copy__(self) -> Any:
        return apply(_COPY, (self,), _NONE)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return apply(_DEEP_COPY, (self,), _NONE)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Unpickles as the plain array, also where refcomm is not installed."""
        if tracers:
            return apply(_PICKLE, (self,), _NONE)
        if claims:
            settle(self, False)
        return operator.getitem, ([self._array], 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if tracers:
            return apply(_AS_NUMPY, (self, dtype, copy), _NONE)
        if claims:
            settle(self, not copy)
        return _as_numpy(self._array, dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        if tracers or method != "__call__" or (kwargs and (len(kwargs) > 1 or len(kwargs.get("out", ())) != 1)):
            return apply(ufuncs[ufunc, method], inputs, kwargs)
        # The usual call needs none of what `apply` looks for. A wrapper inside a list waits through `__array__`.
        plain = []
        for operand in inputs:
            if isinstance(operand, Handle):
                if claims:
                    settle(operand, False)
                operand = operand._array
            plain.append(operand)
        if not kwargs:
            return ufunc(*plain)
        (out,) = kwargs["out"]
        if not isinstance(out, Handle):
            return ufunc(*plain, out=out)
        if claims:
            settle(out, True)
        ufunc(*plain, out=out._array)
        return out

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return apply(functions[function], args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(functions[function], tuple(args), kwargs or _NONE)

    @property
    def __cuda_array_interface__(self) -> Any:
        if not hasattr(self._array, "__cuda_array_interface__"):
            raise AttributeError("the array of this CommTensor is not on a CUDA device")
        return apply(members[type(self._array), "__cuda_array_interface__"], (self,), _NONE)

    __dlpack__ = _forward("dlpack", lambda array, **options: array.__dlpack__(**options))
    __dlpack_device__ = _forward("dlpack_device", lambda array: array.__dlpack_device__())
    if sys.version_info >= (3, 12):
        __buffer__ = _forward("buffer", lambda array, flags: array.__buffer__(flags))

    shape, dtype, real, imag, flat = map(_attribute, ("shape", "dtype", "real", "imag", "flat"))
    data, grad, requires_grad = map(_attribute, ("data", "grad", "requires_grad"))

    __len__ = _forward("len", len)
    __setitem__ = _forward("setitem", operator.setitem)
    __contains__ = _forward("contains", operator.contains)

    __bool__ = _forward("bool", bool)
    __int__ = _forward("int", int)
    __float__ = _forward("float", float)
    __complex__ = _forward("complex", complex)
    __index__ = _forward("index", operator.index)
    __bytes__ = _forward("bytes", bytes)
    __round__ = _forward("round", round)
    __trunc__ = _forward("trunc", math.trunc)

    __neg__ = _forward("neg", operator.neg)
    __pos__ = _forward("pos", operator.pos)
    __abs__ = _forward("abs", abs)
    __invert__ = _forward("invert", operator.invert)

    __eq__ = _binary("eq", operator.eq)
    __ne__ = _binary("ne", operator.ne)
    __lt__ = _binary("lt", operator.lt)
    __le__ = _binary("le", operator.le)
    __gt__ = _binary("gt", operator.gt)
    __ge__ = _binary("ge", operator.ge)

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__, __imod__ = _arithmetic("mod")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("lshift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("rshift")
    __and__, __rand__, __iand__ = _arithmetic("and")
    __or__, __ror__, __ior__ = _arithmetic("or")
    __xor__, __rxor__, __ixor__ = _arithmetic("xor")
    __divmod__, __rdivmod__ = _binary("divmod", divmod), _reflected("divmod", divmod)


def _learn(kind: type) -> None:
    """Give CommTensor the public attributes of a type of array. A `__getattr__` would take a microsecond more."""
    for name in dir(kind):
        if not name.startswith("_") and not hasattr(CommTensor, name):
            setattr(CommTensor, name, property(_member(name)))
    _learnt.add(kind)
    PLAIN.add(kind)


def wrap(array: Any) -> CommTensor:
    """A wrapper that no tracer is told of."""
    if type(array) not in _learnt:
        _learn(type(array))
    tensor = object.__new__(CommTensor)
    tensor._array, tensor._root, tensor._value, tensor._readable, tensor._writable = array, None, None, -1, -1
    return tensor
