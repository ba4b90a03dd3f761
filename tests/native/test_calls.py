"""The gate's code, the table of functions, and a job that calls each of them."""

import re
import subprocess
from pathlib import Path

import pytest

from refcomm.integrations.native import gates, x86_64
from refcomm.integrations.native.functions import FUNCTIONS
from refcomm.records import layout
from refcomm.records.folder import load_run
from tests import jobs
from tests.native.conftest import mpicc


def test_the_machine_code_is_that_of_its_source(tmp_path):
    names = {name: getattr(cls, name).offset for cls in (gates.Gate, gates.Shared) for name, _ in cls._fields_}
    names |= {name: getattr(layout, name) for name in ("ON_A_C_THREAD", "BESIDE_A_THREAD", "AFTER_AN_ERROR")}
    lines = [".intel_syntax noprefix", *(f".set {name}, {value}" for name, value in names.items())]
    lines += [line[x86_64.CODE_COLUMNS :] for line in x86_64.LISTING.splitlines()]
    (tmp_path / "gate.s").write_text("\n".join([*lines, "movabs r11, 0x1122334455", "jmp [r11+code]", ""]))
    for command in ("as gate.s -o gate.o", "objcopy -O binary -j .text gate.o gate"):
        subprocess.run(command.split(), cwd=tmp_path, check=True, timeout=jobs.LIMIT)
    entry = x86_64.entry(0x1122334455)
    assert (tmp_path / "gate").read_bytes() == x86_64.CODE + entry.rstrip(b"\0") and len(entry) == x86_64.ENTRY_BYTES


def letter(parameter):
    if re.search(r"[*\[]|MPI_(File|Aint|Offset|Count)\b", parameter):
        return "p"
    return "h" if "MPI_" in parameter else "i"


@pytest.mark.mpi_4
def test_the_table_agrees_with_the_header(tmp_path):
    (tmp_path / "all.c").write_text("#include <mpi.h>\n")
    prototypes = dict(re.findall(r"\bint\s+MPI_(\w+)\s*\(([^)]*)\)", mpicc("-E", tmp_path / "all.c")))
    for name, types in FUNCTIONS.items():
        for form, count in ((name, "i"), (f"{name}_c", "p")):
            if form in prototypes or form == name:
                declared = "".join(map(letter, prototypes[form].split(",")))
                assert declared.startswith(types.replace("n", count)) and len(declared) <= 12, form


@pytest.mark.mpi_4
@pytest.mark.parametrize(("form", "options"), [("plain", []), ("large", ["--check"])])
def test_calls_through_c_and_through_mpi4py_stay_in_step(tmp_path, form, options):
    arguments = ["-m", "refcomm", "run", *options, Path(__file__).with_name("mixed.py"), form]
    job = jobs.run(4, arguments, tmp_path, REFCOMM_DIR=tmp_path / "records", REFCOMM_BUFFER_SIZE=100_000)
    assert (job.status, job.output) == (0, "done\n")
    assert jobs.analyze(tmp_path / "records")["findings"] == []
    records = load_run(next((tmp_path / "records").iterdir())).records

    def collectives(record):
        calls = (record.decode(row) for row in record.entries)
        return [
            (call.group, call.collective_seq, call.op, call.spec.dtype, call.spec.bytes, call.spec.root)
            for call in calls
            if call.kind == layout.COLLECTIVE and len(record.groups.get(call.group, world).ranks) > 1
            if call.op != "File.Write_all" and call.op != "File.Write_at_all" and "Reduce_scatter" not in call.op
        ]

    world = records[2].groups["0"]
    assert collectives(records[2]) == collectives(records[3]) and len(collectives(records[2])) > 150
    for rank, record in records.items():
        assert not record.missed and not any(call.is_open for call in record.calls)
        for (group, peer), tags in record.channels.items():
            for tag, (sent, _) in tags.items():
                assert sent == records[peer].channels[group, rank].get(tag, (0, 0))[1], (group, rank, peer, tag)
    assert {"MPI_Alltoallw", "MPI_Improbe"} <= {
        records[0].decode(row).site.get("library", "").removeprefix("ctypes, ") for row in records[0].entries
    }
