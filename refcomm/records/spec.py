"""What a record says of a call's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

Shapes = Sequence[Sequence[int]]
# Group rank, dtype, count and bytes, for each peer.
Transfers = Sequence[tuple[int, str, int, int]]


class Spec:
    """Only the fields that were given are stored, so `vars(spec)` is its JSON. See docs/reference/records.md."""

    # Empty if the record has lost the text.
    op: str = ""
    backend: str | None = None
    label: str | None = None
    # Under the `lines` check: the user's line, and those of its callers.
    line: str | None = None
    dtype: str | None = None
    root: int | None = None
    reduce_op: str | None = None
    # The shapes that ranks must agree on, and those that this rank passed.
    shape: Shapes | None = None
    inputs: Shapes = ()
    outputs: Shapes = ()
    # Element counts of uneven calls: every rank's share, or what this rank exchanges with each.
    splits: Sequence[int] | None = None
    sends: Sequence[int] | None = None
    expects: Sequence[int] | None = None
    device: str = "cpu"
    # Whether the call returns once it is queued on a GPU stream.
    queued: bool = False
    by_ucc_pointer: bool = False
    # What has carried the data, if that is not the backend's library alone. Before 1.5, `rides` meant shared memory.
    transport: str | None = None
    rides: bool = False
    abridged: bool = False

    # Barriers.
    timeout: float | None = None
    wait_all_ranks: bool = False

    # new_group.
    ranks: str | None = None
    group_backend: str | None = None

    # The calls of an mpi4py program.
    typed: bool = False
    inter: bool = False
    bytes: int | None = None
    other_buffer: tuple[str, int, int] | None = None
    to: Transfers | None = None
    sources: str | None = None
    unseen: str | None = None
    # Not in a record: the order and shape of the two buffers, for the comparison at the job's end.
    layouts: tuple[Any, Any] = (None, None)

    # Calls on a window. "shared" or "exclusive", for one that holds or needs the lock of its peer, or of every rank.
    lock: str | None = None
    # The call that each of `sources` must make first.
    awaits: str | None = None

    def __init__(self, /, **fields: Any) -> None:
        self.__dict__ = fields

    @property
    def from_(self) -> Transfers | None:
        return self.__dict__.get("from")

    def replace(self, /, **changes: Any) -> Spec:
        return Spec(**{**self.__dict__, **changes})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Spec(**{vars(self)})"
