"""Guards the calls that take one buffer and get no entry for it: on files, on matched messages, and Reduce_local."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from refcomm.integrations.mpi4py.datatypes import surely_fits, type_key
from refcomm.integrations.mpi4py.inspector import Buffers, Inspector, describe
from refcomm.integrations.mpi4py.session import Session
from refcomm.transports.patching import Method, patch_round
from refcomm.verify.calls import Subject


def install(session: Session, inspector: Inspector) -> None:
    def guard(method: Method, name: str, place: int, keyword: str) -> Method:
        writes = "write" not in name.lower()

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            argument = args[place] if len(args) > place else kwargs.get(keyword)
            if not surely_fits(type_key(argument)) and (side := describe(argument)):
                call = Subject(
                    session.rank, session.interceptor.groups.unseen.counters, name, session.tracker.find_site()
                )
                # As for any receive, the message may be shorter than the count.
                if name.startswith("Message") and (shorter := inspector.shorten(call, side)):
                    args, kwargs = (
                        (args[0], shorter[0], *args[2:]),
                        {key: kwargs[key] for key in kwargs.keys() - {keyword}},
                    )
                else:
                    inspector.inspect(call, Buffers(None, side) if writes else Buffers(side, None))
            result = method(*args, **kwargs)
            if isinstance(result, MPI.Request) and result.handle not in session.pending.by_handle:
                session.pending.hold(result)
            return result

        return wrapper

    for name in list(vars(MPI.File)):
        if name.startswith(("Read", "Iread", "Write", "Iwrite")) and not name.endswith("_end"):
            patch_round(MPI.File, name, guard, f"File.{name}", 1 + ("_at" in name), "buf")
    for name in ("Recv", "Irecv", "irecv"):
        patch_round(MPI.Message, name, guard, f"Message.{name}", 1, "buf")
    patch_round(MPI.Op, "Reduce_local", guard, "Reduce_local", 2, "inoutbuf")
