"""`refcomm analyze` on PyTorch's dumps: real ones from gloo, and NCCL's as its source describes them."""

import gzip
import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys

import pytest

from refcomm.records.dump_files import MAX_BYTES
from tests import jobs
from tests.dumps import job

GLOO = jobs.ROOT / "tests" / "samples" / "gloo"
PAIRS = {"1": [0, 1], "2": [2, 3]}


def verdicts(document):
    return [(finding["kind"], finding["culprits"]) for finding in document["findings"]]


def skipping(odd=2, **options):
    ranks = job(**options)
    for recorder in ranks:
        if recorder.rank != odd:
            recorder.collective(state="scheduled", line=88)
    return ranks


def edited(sample, folder, edit):
    for path in (GLOO / sample).iterdir():
        dump = pickle.loads(path.read_bytes())
        edit(int(path.name[-1]), dump["entries"])
        (folder / path.name).write_bytes(pickle.dumps(dump))


@pytest.mark.parametrize(
    ("sample", "expected", "waiting"),
    [
        ("healthy_p2p", [], None),
        ("skipped_collective", [("missing", [2])], [0, 1, 3]),
        ("size_mismatch", [("mismatch", [1])], None),
        ("subgroup_hang", [("missing", [3])], [0, 1, 2]),
    ],
)
def test_real_dumps(analyze, sample, expected, waiting):
    document = analyze(folder=GLOO / sample)
    assert (document["world_size"], verdicts(document)) == (4, expected)
    assert not waiting or document["findings"][0]["waiting"] == waiting


def test_the_line_is_the_users_and_torch_is_not_imported():
    code = "import sys; sys.modules['torch'] = sys.modules['mpi4py'] = None; from refcomm.cli import main; main()"
    command = [sys.executable, "-c", code, "analyze", GLOO / "skipped_collective"]
    done = subprocess.run(command, env=jobs.environment(), capture_output=True, text=True)
    assert "ranks 0-1,3: waiting in all_reduce(float32[8]) at cases.py:25" in done.stdout, done.stderr


def test_gloo_retires_a_call_that_timed_out(analyze, tmp_path):
    edited("skipped_collective", tmp_path, lambda rank, entries: entries[-1].update(retired=True))
    assert verdicts(analyze()) == [("missing", [2])]


def test_a_last_call_that_is_about_to_be_retired(analyze, tmp_path):
    edited("healthy_p2p", tmp_path, lambda rank, entries: entries[-1].update(retired=rank != 1))
    assert verdicts(analyze()) == []


def test_a_member_that_never_used_its_gloo_subgroup_is_not_known(analyze, tmp_path):
    edited("subgroup_hang", tmp_path, lambda rank, entries: rank == 3 and entries.pop())
    # Rank 3 is absent from the world's barrier for certain. Rank 2 is stuck, and must not be blamed.
    assert verdicts(analyze()) == [("missing", [3])]


@pytest.mark.parametrize("version", ["1.0", "1.5", "2.4", "2.10"])
@pytest.mark.parametrize("ring", [2, 2000])
def test_versions_and_wrapped_rings(analyze, version, ring):
    document = analyze(skipping(odd=0, version=version, ring=ring))
    assert verdicts(document) == [("missing", [0])]
    assert document["findings"][0]["where"] == {"0": "train.py:10", **dict.fromkeys("123", "train.py:88")}
    assert verdicts(analyze(job(version=version, ring=ring))) == []


@pytest.mark.parametrize(
    ("version", "ring", "expected"),
    [("2.10", 3, ("missing", [3])), ("1.5", 2000, ("missing", [3])), ("1.5", 6, ("unknown", []))],
)
def test_uneven_messages_do_not_shift_collectives(analyze, version, ring, expected):
    ranks = job(version=version, ring=ring)
    ranks[0].message("send", 1), ranks[1].message("recv", 0)
    ranks[0].batch([("send", 1), ("recv", 1)]), ranks[1].batch([("recv", 0), ("send", 0)])
    for recorder in ranks:
        recorder.collective("broadcast")
    assert verdicts(analyze(ranks)) == []
    for recorder in ranks[:3]:
        recorder.collective(state="started")
    assert verdicts(analyze(ranks)) == [expected]


def test_a_shared_counter_whose_messages_are_overwritten_proves_no_mismatch(analyze):
    ranks = job(version="1.5", ring=4)
    ranks[0].message("send", 1), ranks[1].message("recv", 0)
    for length in range(1, 9):
        for recorder in ranks:
            recorder.collective(sizes=(length,))
    document = analyze(ranks)
    assert verdicts(document) == [] and "group 0 is left out" in document["notes"][0]


@pytest.mark.parametrize(
    ("field", "odd"), [("op", {"op": "broadcast"}), ("dtype", {"dtype": "Half"}), ("shape", {"sizes": (9,)})]
)
@pytest.mark.parametrize("state", ["completed", "timed out"])
def test_mismatches(analyze, field, odd, state):
    ranks = job()
    for recorder in ranks:
        recorder.collective(state=state, **(odd if recorder.rank == 3 else {}))
    (finding,) = analyze(ranks)["findings"]
    assert (finding["field"], finding["culprits"], finding["collective_seq_id"]) == (field, [3], 4)


def test_harmless_differences(analyze):
    ranks = job()
    for rank, recorder in enumerate(ranks):
        recorder.collective(sizes=(2, 4) if rank else (8,))
        recorder.collective("all_to_all", (rank,), (3 - rank,))
        recorder.collective("gather", (2,), (4, 2) if rank == 1 else (0,))
        recorder.collective("scatter", (4, 2) if rank == 1 else (0,), (2,))
        recorder.collective("_all_gather_base" if rank else "all_gather", (2,), (8,))
    assert verdicts(analyze(ranks)) == []


def test_calls_queued_behind_a_stalled_one_blame_nobody(analyze):
    ranks = job(subgroups=PAIRS)
    ranks[2].collective(group="2", state="started")
    for recorder in ranks * 3:
        recorder.collective(state="scheduled")
    assert verdicts(analyze(ranks)) == [("missing", [3])]


def test_messages(analyze):
    ranks = job(subgroups=PAIRS)
    ranks[3].message("recv", 2, "2", "started")
    assert verdicts(analyze(ranks)) == [("missing", [2])]
    ranks[2].batch([("recv", 3)], "2", "started")
    assert verdicts(analyze(ranks)) == [("deadlock", [2, 3])]


@pytest.mark.parametrize(
    ("op", "state", "kind"),
    [
        ("all_reduce", "timed out", "transport"),
        ("broadcast", "timed out", "unknown"),
        ("all_reduce", "started", "unknown"),
    ],
)
def test_all_have_entered(analyze, op, state, kind):
    ranks = job()
    for recorder in ranks:
        recorder.collective(op, state=state)
    assert verdicts(analyze(ranks)) == [(kind, [])]


@pytest.mark.parametrize("absent", [None, 2])
def test_a_call_that_was_given_up_has_no_known_wait(analyze, absent):
    ranks = job()
    for recorder in ranks:
        if recorder.rank != absent:
            recorder.collective(state="timed out")
    document = analyze(ranks)
    assert verdicts(document) == [("missing", [2]) if absent else ("transport", [])]
    assert not re.search(r"\d s\b", document["findings"][0]["message"])
    assert any("gave up on a call" in note for note in document["notes"])


def test_an_older_dump_is_not_blamed(analyze):
    ranks = skipping()
    ranks[2].entries.pop()
    assert verdicts(analyze(ranks)) == [("unknown", [])]
    for recorder in ranks[:2] + ranks[3:]:
        recorder.entries.pop()
    assert verdicts(analyze(ranks)) == [("unknown", [])]


@pytest.mark.parametrize(
    ("kept", "expected"),
    [
        ([0, 1, 2], ("missing", [2])),
        ([0, 1, 3], ("unresponsive", [2])),
        ([0, 1], ("unknown", [])),
        ([2], ("unknown", [])),
    ],
)
def test_ranks_without_a_dump(analyze, kept, expected):
    document = analyze([skipping()[rank] for rank in kept])
    assert (document["world_size"], verdicts(document)) == (4, [expected])


def test_a_job_large_enough_for_several_processes(analyze):
    ranks = job(size=40, warm=0)
    for recorder in ranks:
        for step in range(1000):
            odd = (recorder.rank, step) == (37, 500)
            recorder.collective(sizes=(1 + step % 9 + odd,), line=7 if odd else 10 + recorder.rank)
    (finding,) = analyze(ranks)["findings"]
    assert (finding["culprits"], finding["collective_seq_id"]) == ([37], 501)
    assert (finding["where"]["37"], finding["where"]["2"]) == ("train.py:7", "train.py:12")


def test_a_recorder_that_was_off(analyze):
    assert "TORCH_FR_BUFFER_SIZE" in analyze(job(warm=0))["findings"][0]["message"]


@pytest.mark.parametrize(
    "name",
    [
        *("nccl_trace_rank_{rank}", "gpu-{host}.cluster2_trace_{rank}", "rank{rank}_node{host}.pkl", "{rank}.json"),
        *("trace_{rank}.node-{host}", "trace_10.0.0.{host}_{rank}.json", "node{host}/trace_{rank}", "{rank}@n{host}"),
    ],
)
def test_file_names_and_strays(analyze, tmp_path, name):
    for recorder in skipping():
        recorder.write(tmp_path, name.format(rank=recorder.rank, host=17 + recorder.rank // 2))
    (tmp_path / "slurm-2.out").write_text("step 1\n")
    (tmp_path / "config_7.json").write_text('{"version": 1}')
    (tmp_path / "weights_9.pkl").write_bytes(pickle.dumps([1.0]))
    os.mkfifo(tmp_path / "trace_8.pipe")
    with (tmp_path / "core.123").open("wb") as core:
        core.truncate(MAX_BYTES + 1)
    document = analyze()
    assert (document["world_size"], verdicts(document)) == (4, [("missing", [2])])


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n" + json.dumps(json.loads(text), indent=2)).replace("\n", "\r\n").encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: pickle.dumps(json.loads(text), 0),
    ],
)
def test_other_encodings(analyze, tmp_path, rewrite):
    for path in (GLOO / "size_mismatch").iterdir():
        (tmp_path / path.name).write_bytes(rewrite(path.read_text()))
    assert analyze() == analyze(folder=GLOO / "size_mismatch")


def test_a_pickle_cannot_run_code(analyze, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.10", "entries": [Payload()]}))
    assert "only primitive values" in analyze() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b'{"version": "3.0", "entries": []}', "format version '3.0'"),
        (b'{"version": "2.4", "entries": [{}]}', "lacks 'collective_seq_id'"),
        (b'{"version": "2.4", "entries": [', "damaged JSON"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "damaged pickle"),
    ],
)
def test_unreadable_input(analyze, tmp_path, contents, cause):
    (tmp_path / "trace_2").write_bytes(contents)
    assert cause in analyze()
    # Its rank lived to write it, and may well have been waiting too.
    assert verdicts(analyze([recorder for recorder in skipping() if recorder.rank != 2])) == [("unknown", [])]


def test_a_dump_past_the_limit_is_refused(analyze, tmp_path):
    with (tmp_path / "trace_4").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    assert "trace_4: larger than the limit of 256 MiB" in analyze(job())


def test_two_jobs_are_not_mixed(analyze, tmp_path):
    shutil.copytree(GLOO, tmp_path / "all")
    assert "expected the dumps of one job" in analyze(folder=tmp_path / "all")


@pytest.mark.extended
def test_no_value_crashes_the_analyzer(analyze, tmp_path):
    draw = random.Random(0)
    odd_values = [None, -1, 0, 7, 2**70, 1.5, "", "x", "nccl:send 0->9", "nccl:coalesced", [], [[]], [None], {}, True]
    for _ in range(300):
        ranks = skipping(subgroups=PAIRS, ring=draw.choice([3, 2000]))
        ranks[0].message("send", 1, "1", "started")
        for recorder in ranks:
            recorder.write(tmp_path)
        dump = (victim := draw.choice(ranks)).dump()
        part = draw.choice([dump, dump["pg_config"]["0"], dump["entries"][0], *[dump["entries"][-1]] * 3])
        part[draw.choice(list(part))] = draw.choice(odd_values)
        (tmp_path / f"trace_{victim.rank}").write_bytes(pickle.dumps(dump))
        assert analyze()["world_size"] >= 4
