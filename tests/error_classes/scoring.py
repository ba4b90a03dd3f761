"""Runs the programs under `refcomm run`, and judges the jobs' logs."""

import ast
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests import jobs

HERE = Path(__file__).parent
LIMIT = 25
MODES = {"default": ([], {}), "all": (["--verify", "all", "--check", "--strict-send", "--leaks"], {})}
THREE_RANKS = {"message_race", "conflicting_accesses"}

ERROR, WARNING = CAUGHT = "ended with an error", "warning only"
UNNAMED, SILENT, HANG = MISSED = "failed, line not named", "missed", "hang"


class ErrorClass(NamedTuple):
    name: str
    module: str
    labels: str
    ranks: int


def read_classes():
    """From the source, since importing it would start MPI in this process."""
    for module in ("local", "matching", "windows", "startup"):
        for node in ast.parse((HERE / f"{module}.py").read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.args.args[-1].arg == "faulty":
                labels = ast.get_docstring(node).splitlines()[0].rstrip(".")
                yield ErrorClass(node.name, module, labels, 3 if node.name in THREE_RANKS else 2)


CLASSES = {one.name: one for one in read_classes()}


def twin_batches(names):
    """The classes whose twins can share a job, by a name for that job."""
    batches = {}
    for one in map(CLASSES.get, names):
        batches.setdefault(one.name if one.module == "startup" else f"{one.ranks}_ranks", []).append(one.name)
    return batches


def run(names, variant, mode, folder, limit):
    """The job's status, which is None if it did not end by itself, and its log."""
    options, settings = MODES[mode]
    paths = [f"{CLASSES[name].module}.{name}" for name in names]
    arguments = ["-m", "refcomm", "run", *options, HERE / "programs.py", variant, *paths]
    with jobs.Job(CLASSES[names[0]].ranks, arguments, folder, **settings) as job:
        try:
            return job.process.wait(limit), job.output
        except subprocess.TimeoutExpired:
            return None, job.output


def judge(status, log, line):
    """One of refcomm's messages, with its indented lines or its traceback, must name both a rank and `line`."""
    if status is None:
        return HANG
    file, number = line.split(":")
    place = rf'\b{re.escape(file)}(:|", line ){number}\b'
    for message in re.findall(r"refcomm: .*(?:\n(?: |Traceback ).*)*", log):
        if re.search(r"\branks? \d", message) and re.search(place, message):
            return ERROR if status else WARNING
    return UNNAMED if status else SILENT


def run_faulty(name, mode, folder):
    """The outcome, and the log."""
    status, log = run([name], "faulty", mode, folder, LIMIT)
    return judge(status, log, jobs.marked_line(HERE / f"{CLASSES[name].module}.py", name)), log


def run_twins(names, mode, folder):
    """Whether they raised an alarm, and the log."""
    status, log = run(names, "correct", mode, folder, jobs.LIMIT)
    return status != 0 or "refcomm:" in log, log
