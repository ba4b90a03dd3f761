"""Runs a page of the manual as its reader would. `python -m tests.manual PAGE` prints what its commands really say.

A `python` block that starts with `# NAME.py` is saved under that name; any other runs on two ranks. In a `console`
block, each `$ command` runs, and must print the lines under it, in any order, where `...` stands for any text. A
command must succeed, unless a comment before the block says `<!-- fails -->`, which applies to its last command.
"""

import os
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests import jobs

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").rglob("*.md"))]
# What the manual calls the folder that the commands run in.
HOME = "/home/me/project"
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# What differs from run to run, and what stands in for it.
VARYING = [
    (re.compile(r"\(\S+, pid \d+\)"), "(HOST)"),
    (re.compile(r"refcomm-runs/[\w.-]+"), "refcomm-runs/RUN"),
    (re.compile(r"\d[\d.,]* ?(s|ms|[uµ]s|[kMG]B|%)(?!\w)"), "AMOUNT"),
    (re.compile(r"\s+"), " "),
]


@dataclass
class Command:
    line: str
    shown: list = field(default_factory=list)
    fails: bool = False
    files: dict = field(default_factory=dict)


def blocks(page, language):
    return [text for _, kind, text in BLOCK.findall(page.read_text()) if kind == language]


def commands(page):
    """Each with the files that the page has shown since the one before."""
    found, files = [], {}
    for comment, language, text in BLOCK.findall(page.read_text()):
        if language == "python" and (named := re.match(r"# (\S+\.py)\n", text)):
            files[named[1]] = text
        elif language == "python":
            found.append(Command("mpiexec -n 2 python example.py", files={"example.py": text}))
        elif language == "console":
            for part in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                line, *shown = part.splitlines()
                found.append(Command(line, shown, files=files))
                files = {}
            found[-1].fails = comment == "fails"
    assert not files, f"{page.name}: no command runs {', '.join(files)}"
    return found


def run(page, folder):
    """Yields each command with its exit status and its output."""
    (folder / "examples").symlink_to(jobs.ROOT / "examples")
    path = os.pathsep.join(map(str, [jobs.ROOT / "scripts", Path(sys.executable).parent, os.environ["PATH"]]))
    for command in commands(page):
        for name, text in command.files.items():
            (folder / name).write_text(text)
        with jobs.Job(0, [], folder, ["sh", "-c", command.line], PATH=path, GLOO_SOCKET_IFNAME="lo") as job:
            job.wait(300).until_nothing_is_left()
        output = job.output.replace(str(folder), HOME)
        job.log.unlink()
        yield command, job.status, output


def steady(line):
    for pattern, stand_in in VARYING:
        line = pattern.sub(stand_in, line)
    return line.strip()


def missing(shown, output):
    """The shown lines that `output` lacks. One may stand inside a longer line, since ranks write at the same time."""
    printed = "\n".join(map(steady, output.splitlines()))
    return [line for line in shown if not re.search(".*".join(map(re.escape, steady(line).split("..."))), printed)]


def complaints(command, status, output):
    wrong_status = [f"the exit status was {status}"] * (bool(status) != command.fails)
    return wrong_status + [f"not printed: {line}" for line in missing(command.shown, output)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for result in run(Path(sys.argv[1]), Path(scratch)):
            print(f"$ {result[0].line}\n{result[2]}", *(f"!! {text}\n" for text in complaints(*result)), sep="")
