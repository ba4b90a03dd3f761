"""Hooks for windows and files."""

from __future__ import annotations

import ctypes
from typing import Any

from mpi4py import MPI

from refcomm.integrations.native.functions import EPOCH_CALLS, FILE_COLLECTIVES, FILE_WRITES, WINDOW_CONSTRUCTORS
from refcomm.integrations.native.gates import Before
from refcomm.integrations.native.hooks.abi import UNSIGNED, read_handle, read_int, read_pointer
from refcomm.integrations.native.hooks.call import After, LibraryCall, Maker


def _op(call: LibraryCall) -> str:
    """mpi4py's name, which goes on record."""
    cls, _, method = call.name.partition("_")
    return f"{cls}.{method.capitalize()}"


def _constructor(call: LibraryCall) -> Before:
    read = read_pointer if call.name == "File_open" else read_handle

    def before(*arguments: int) -> After | None:
        comm = arguments[WINDOW_CONSTRUCTORS[call.name][0]] & UNSIGNED
        if call.name == "File_open" and arguments[1]:
            call.session.windows.files.note_name(ctypes.string_at(arguments[1]))
        return call.collective(
            _op(call), comm, lambda entry: call.session.windows.track_made(read(arguments[-1]), entry)
        )

    return before


def _collective(call: LibraryCall) -> Before:
    op, posts = _op(call), call.name.startswith("File_i")
    find = {"Win_free": read_handle, "File_close": read_pointer}.get(call.name, UNSIGNED.__and__)
    handle_at = 1 if call.name == "Win_fence" else 0

    def before(*arguments: int) -> After:
        end = call.session.windows.begin_collective(op, find(arguments[handle_at]), call.via)
        request = arguments[-1] if posts else 0
        return lambda error: end(MPI.Exception(error)) if error else end(None, read_handle(request))

    return before


def _epoch_call(call: LibraryCall) -> Before:
    op, begin = _op(call), call.session.windows.begin_epoch_call

    def before(*arguments: Any) -> After:
        *leading, window = arguments
        if call.name in ("Win_post", "Win_start"):
            leading[0] = MPI.Group.fromhandle(leading[0] & UNSIGNED)
        elif call.name == "Win_lock":
            leading[:2] = leading[1], leading[0]
        end = begin(op, window & UNSIGNED, call.via, *leading)
        return lambda error: end(not error)

    def before_test(window: int, flag: int) -> After:
        end = begin(op, window & UNSIGNED, call.via)
        return lambda error: end(not error and bool(read_int(flag)))

    return before_test if call.name == "Win_test" else before


MAKERS: dict[str, Maker] = {
    **dict.fromkeys(WINDOW_CONSTRUCTORS, _constructor),
    **dict.fromkeys((*FILE_COLLECTIVES, "File_close", "Win_fence", "Win_free"), _collective),
    **dict.fromkeys(FILE_WRITES, lambda call: lambda file: call.session.windows.files.note_write(file, call.via)),
    **dict.fromkeys(EPOCH_CALLS, _epoch_call),
}
