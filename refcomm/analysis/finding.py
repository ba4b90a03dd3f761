"""One conclusion about a run."""

from __future__ import annotations

from dataclasses import dataclass, field

from refcomm.ranks import fold, unfold
from refcomm.records.model import Json

# Root causes first.
KINDS = (
    *("mismatch", "misuse", "nonfinite"),
    *("exited", "unresponsive", "unmatched_p2p", "deadlock", "missing", "transport", "unknown"),
)
# The kinds that are found in a call itself and not in a wait, each with its error.
ERRORS = {"mismatch": "CollectiveMismatchError", "misuse": "BufferMisuseError", "nonfinite": "NonFiniteError"}


@dataclass
class Finding:
    kind: str
    culprits: list[int]
    message: str
    waiting: list[int] = field(default_factory=list)
    group: str | None = None
    collective_seq_id: int | None = None
    op: str | None = None
    where: dict[str, str] = field(default_factory=dict)
    # For a mismatch, the first difference. For a misuse, what is wrong.
    differs: str | None = None
    # Which of "mismatch", "exited" and "deadlock" makes the wait hopeless, if that is certain.
    proof: str | None = None
    # Whether it only follows from an error that an earlier finding explains.
    secondary: bool = False

    @property
    def incident(self) -> str:
        """The same text wherever the same fault is found."""
        if self.kind in ERRORS:
            return f"{self.kind} {fold(self.culprits)} {self.group} #{self.collective_seq_id}"
        return f"stall {fold(self.culprits)}"

    @property
    def topic(self) -> str:
        """The same text for one mistake in the program, whichever ranks make it and however often."""
        return f"{self.kind} {self.differs} {' '.join(sorted(set(self.where.values())))}"

    def to_public_json(self) -> Json:
        keys = ("kind", "culprits", "waiting", "group", "collective_seq_id", "op", "where", "message")
        return {key: getattr(self, key) for key in keys} | ({"field": self.differs} if self.differs else {})

    def to_stored_json(self) -> Json:
        return self.to_public_json() | {"culprits": fold(self.culprits), "waiting": fold(self.waiting)}

    @classmethod
    def from_stored_json(cls, data: Json) -> Finding:
        culprits, waiting = list(unfold(data["culprits"])), list(unfold(data["waiting"]))
        place = (data["group"], data["collective_seq_id"], data["op"], data["where"])
        return cls(data["kind"], culprits, data["message"], waiting, *place, differs=data.get("field"))
