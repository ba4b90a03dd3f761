"""Writes flight-recorder dumps as NCCL does, which cannot run without a GPU."""

import json
import pickle


class Recorder:
    """One rank. With version "1.x", messages and collectives share `seq_id`."""

    def __init__(self, rank, groups, version="2.10", ring=2000, backend="nccl"):
        self.rank, self.version, self.ring, self.backend = rank, version, ring, backend
        self.groups = {name: list(ranks) for name, ranks in groups.items() if rank in ranks}
        self.counters = {name: {"collective_seq_id": 0, "p2p_seq_id": 0, "op_id": 0} for name in self.groups}
        self.entries = []

    def collective(self, op="all_reduce", sizes=(8,), out=None, group="0", dtype="Float", state="completed", line=10):
        self.counters[group]["collective_seq_id"] += 1
        self._add(op, sizes, out or sizes, group, dtype, state, line, False)

    def message(self, op, peer, group="0", state="completed", numbered=True):
        self.counters[group]["collective_seq_id" if self.version < "2" else "p2p_seq_id"] += numbered
        own, other = (self.groups[group].index(rank) for rank in (self.rank, peer))
        self._add(f"{op} {own}{'->' if op == 'send' else '<-'}{other}", (4,), (4,), group, "Float", state, 20, True)

    def batch(self, messages, group="0", state="completed"):
        for index, (op, peer) in enumerate(messages):
            self.message(op, peer, group, "scheduled", index == 0)
        self._add("coalesced", None, None, group, None, state, 20, True)

    def _add(self, name, sizes, out, group, dtype, state, line, is_p2p):
        counters, now = self.counters[group], 10**18 + 1000 * len(self.entries)
        counters["op_id"] += 1
        frames = [("all_reduce", "/env/torch/distributed/distributed_c10d.py", 3245), ("step", "/job/train.py", line)]
        numbers = {"seq_id": counters["collective_seq_id"]} if self.version < "2" else counters | {"is_p2p": is_p2p}
        self.entries.append(
            {
                "record_id": len(self.entries),
                "pg_id": list(self.groups).index(group),
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                **numbers,
                "profiling_name": f"{self.backend}:{name}",
                "input_sizes": [] if sizes is None else [list(sizes)],
                "output_sizes": [] if out is None else [list(out)],
                "input_dtypes": [dtype] if dtype else [],
                "output_dtypes": [dtype] if dtype else [],
                "state": "started" if state == "timed out" else state,
                "retired": state in ("completed", "timed out"),
                "time_created_ns": now,
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": now + 500 if state == "completed" else None,
                "timeout_ms": 600_000,
                "frames": [dict(zip(("name", "filename", "line"), frame, strict=True)) for frame in frames],
            }
        )

    def dump(self):
        dump = {"version": self.version, "entries": self.entries[-self.ring :]}
        if self.version < "1.4":
            return dump | {"entries": [{k: v for k, v in e.items() if k != "record_id"} for e in dump["entries"]]}
        descs = {name: "default_pg" if name == "0" else "undefined" for name in self.groups}
        config = {name: {"name": name, "desc": descs[name], "ranks": str(ranks)} for name, ranks in self.groups.items()}
        return dump | {"pg_config": config}

    def write(self, folder, name="trace_{}"):
        path = folder / name.format(self.rank)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(json.dumps(self.dump()).encode() if path.suffix == ".json" else pickle.dumps(self.dump()))


def job(size=4, subgroups=None, warm=3, **options):
    ranks = [Recorder(rank, {"0": range(size), **(subgroups or {})}, **options) for rank in range(size)]
    for recorder in ranks:
        for _ in range(warm):
            recorder.collective()
    return ranks
