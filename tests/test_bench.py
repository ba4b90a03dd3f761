"""`refcomm bench` as a user runs it, and that it notices wrong values."""

import json

import numpy as np
import pytest

from refcomm import ops
from refcomm.cli import main
from refcomm.tools.bench.cases import OPERATIONS, WAYS, Case
from tests import jobs

BENCH = ["-m", "refcomm", "bench", "-n", "2", "-w", "1", "--rounds", "2"]


def results(ranks, arguments, folder, **settings):
    job = jobs.run(ranks, [*BENCH, *arguments, "--json", "out.json"], folder, **settings)
    assert job.status == 0 and job.output.count("# Wrong values: 0 OK") == 1, job.output
    return json.loads((folder / "out.json").read_text()), job.output


def test_every_collective_against_mpi4py(tmp_path):
    arguments = ["all", "-b", "12", "-e", "3K", "-f", "256", "-r", "1", "--compare", "--no-gloo"]
    report, output = results(3, arguments, tmp_path)
    assert (report["ranks"], report["backend"], report["compared"]) == (3, jobs.BACKEND, ["mpi4py"])
    assert list(dict.fromkeys(row["op"] for row in report["results"])) == list(OPERATIONS)
    rows = {(row["op"], row["size"]): row for row in report["results"]}
    for op, count, factor in [("all_reduce", 768, 4 / 3), ("all_gather", 256, 2 / 3), ("broadcast", 768, 1)]:
        row = rows[op, 3072]
        assert (row["count"], row["wrong"]) == (count, 0)
        assert row["algbw_gbps"] == pytest.approx(3072 / row["time_us"] / 1e3)
        assert row["busbw_gbps"] == pytest.approx(factor * row["algbw_gbps"])
    assert all(row["compare"]["mpi4py"]["ratio"] > 0 for row in rows.values())
    assert sum(line.split()[:3] == ["3072", "768", "float32"] for line in output.splitlines()) == 5


def test_every_dtype_and_reduction(tmp_path):
    arguments = ["reduce_scatter", "sendrecv", "-d", "all", "-o", "all", "--sizes", "1K", "--async"]
    report, _ = results(2, arguments, tmp_path)
    assert len(report["results"]) == 12 * 4 + 4 + 12


@pytest.mark.extended
def test_gloo_and_the_plot(tmp_path):
    report, _ = results(2, ["all", "-e", "16", "--compare", "--plot", "out.svg"], tmp_path)
    assert set(report["results"][0]["compare"]) == {"mpi4py", "gloo"}
    assert all(word in (tmp_path / "out.svg").read_text() for word in ("ping_pong", "gloo", "microseconds"))


@pytest.mark.extended
def test_every_way_of_calling(tmp_path):
    report, _ = results(3, ["--ways", "--sizes", "8,8K", "--compare", "--no-gloo"], tmp_path)
    assert [row["op"] for row in report["results"]] == [way for way in WAYS for _ in range(2)]
    assert all(row["wrong"] == 0 and row["compare"]["mpi4py"]["ratio"] > 0 for row in report["results"])


def test_wrong_values_fail_the_run(tmp_path):
    (tmp_path / "broken.py").write_text(
        "import sys, refcomm\n"
        "from refcomm.cli import main\n"
        "refcomm.broadcast = lambda tensor, src: None\n"
        "sys.exit(main(['bench', 'broadcast', '--sizes', '40', '-n', '1']))\n"
    )
    job = jobs.run(2, ["broken.py"], tmp_path)
    assert job.status == 1 and "# Wrong values: 20 FAILED" in job.output, job.output


def test_shares_in_the_wrong_order_are_wrong():
    case = Case.of_size(ops.ALL_TO_ALL, np.dtype("int8"), None, 4 * 128, 4)
    right = np.concatenate([case.given(peer, 512)[128:256] for peer in range(4)])
    assert case.count_wrong(1, right) == 0
    assert case.count_wrong(1, np.roll(right, 128)) > 500 and case.count_wrong(2, right) > 500


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-b 0", "a positive size"),
        ("-e 99999G", "within this host's"),
        ("-b 1M -e 1K", "at most -e"),
        ("-f 1", "from 2 up"),
        ("--sizes 8 -b 8", "either --sizes"),
        ("-d int8 -o avg", "a float type"),
        ("-g 1", "not offered"),
        ("--ways broadcast", "takes no collective"),
        ("allsum", "one of all_reduce"),
        ("--plot out.txt", "ends in one of .png"),
    ],
)
def test_bad_arguments(arguments, complaint, capsys):
    try:
        status = main(["bench", *arguments.split()])
    except SystemExit as stop:
        status = stop.code
    assert status == 2 and complaint in capsys.readouterr().err


def test_an_output_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    job = jobs.run(2, [*BENCH, "--json", "missing/out.json"], tmp_path)
    assert job.status == 2 and job.output.count("missing/out.json") == 1 and "busbw" not in job.output, job.output
