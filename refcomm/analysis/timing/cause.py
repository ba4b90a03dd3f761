"""One reason why a run is slow."""

from __future__ import annotations

from dataclasses import dataclass

from refcomm.records.model import Json


@dataclass
class Cause:
    # "straggler", "imbalance", "garbage_collection", "shared_processor", "tiny_calls" or "memory".
    kind: str
    # How much shorter the run would be without it.
    seconds: float
    ranks: list[int]
    title: str
    evidence: list[str]
    advice: str
    where: tuple[str, ...] = ()

    def to_public_json(self) -> Json:
        about = {"kind": self.kind, "seconds": round(self.seconds, 6), "ranks": self.ranks, "where": list(self.where)}
        return about | {"message": "\n".join([self.title, *self.evidence]), "advice": self.advice}
