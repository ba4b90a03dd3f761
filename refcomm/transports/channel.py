"""The watchdogs' private channel: JSON messages on a communicator of their own. Nothing here ever blocks."""

from __future__ import annotations

import json
from collections.abc import Iterator

import numpy as np
from mpi4py import MPI

from refcomm.records.model import Json
from refcomm.transports.base import Steps

_MESSAGES_AT_ONCE = 4096


class MpiReceipt:
    """Tells whether the addressee's watchdog has taken a message, and so that it is alive."""

    __slots__ = ("delivered",)

    def __init__(self) -> None:
        self.delivered = False


class MpiChannel:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self.rank = comm.Get_rank()
        self._sending: list[tuple[MPI.Request, MpiReceipt]] = []
        self._arriving: list[tuple[MPI.Request, int, bytearray]] = []
        self._to_self: list[bytes] = []
        self._sealed = False
        self._status = MPI.Status()

    def send(self, rank: int, message: Json) -> MpiReceipt:
        receipt, body = MpiReceipt(), json.dumps(message).encode()
        if rank == self.rank:
            self._to_self.append(body)
            receipt.delivered = True
        elif not self._sealed:
            self._sending.append((self._comm.Issend(body, rank), receipt))
        return receipt

    def collect(self) -> Iterator[tuple[int, Json]]:
        """The messages that have come, each with its sender."""
        if self._sending:
            for request, receipt in self._sending:
                receipt.delivered = request.Test()
            self._sending = [item for item in self._sending if not item[1].delivered]
        for _ in range(_MESSAGES_AT_ONCE):
            # A probe that finds nothing also drives MPI's progress, so a second one may.
            message = self._comm.Improbe(status=self._status) or self._comm.Improbe(status=self._status)
            if message is None:
                break
            room = bytearray(self._status.Get_count(MPI.BYTE))
            self._arriving.append((message.Irecv(room), self._status.Get_source(), room))
        arriving, self._arriving = self._arriving, []
        for request, sender, room in arriving:
            if request.Test():
                yield sender, json.loads(room)
            else:
                self._arriving.append((request, sender, room))
        own, self._to_self = self._to_self, []
        for body in own:
            yield self.rank, json.loads(body)

    @property
    def is_receiving(self) -> bool:
        return bool(self._arriving)

    def close_with_peers(self, flag: bool, any_flag: list[bool]) -> Steps:
        """Ends once every rank has come here and no message is under way. Says whether any rank raised its flag."""
        flags = np.array([flag], np.int32)
        yield self._comm.Iallreduce(MPI.IN_PLACE, flags, MPI.MAX)
        any_flag.append(bool(flags[0]))
        self._sealed = True
        yield self
        yield self._comm.Ibarrier()
        yield self
        self._comm.Free()

    def Test(self) -> bool:
        return not self._sending and not self._arriving

    def abort(self, status: int) -> None:
        MPI.COMM_WORLD.Abort(status)
