"""Writes a file that is made from a run, without harming the run or leaving half a file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from refcomm.records import layout


def write_output(path: Path, pieces: Iterable[str], run_folder: Path, opening: str) -> None:
    """`opening` is how such a file begins, which tells an earlier one from the run's own files. Raises `OSError`."""
    if path.is_dir():
        raise IsADirectoryError(f"{path}: expected the name of a file, got a folder")
    if path.exists() and not path.is_file():
        _write(path, pieces)
        return
    target = path.resolve()
    if target.exists():
        with target.open("rb") as file:
            start = file.read(len(opening))
        if start.startswith(layout.MAGIC) or (
            target.is_relative_to(run_folder.resolve()) and start != opening.encode()
        ):
            raise FileExistsError(f"{path}: expected an output apart from the input, got one of a run's files")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".refcomm-{os.getpid()}.part")
    try:
        _write(draft, pieces)
        draft.replace(target)
    except OSError as error:
        raise OSError(f"{path}: cannot be written ({error.strerror or error})") from error
    finally:
        draft.unlink(missing_ok=True)


def _write(path: Path, pieces: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(pieces)
