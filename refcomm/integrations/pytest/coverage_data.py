"""Carries coverage.py's measurement to the ranks and back, under pytest-cov or `coverage run`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from refcomm.records.model import Json

_OPTIONS = ("branch", "cover_pylib", "source", "source_pkgs", "include", "omit")


def _current() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage and coverage.Coverage.current()


def _expect_gaps(measurement: Any) -> None:
    """A process may run none of the project's code, since the others do."""
    gaps = ["no-data-collected", "module-not-imported", "module-not-measured"]
    measurement.set_option("run:disable_warnings", [*{*measurement.get_option("run:disable_warnings"), *gaps}])


def settings() -> Json | None:
    """Those of the controller's measurement, if it makes one."""
    if not (measurement := _current()):
        return None
    _expect_gaps(measurement)
    options = {name: measurement.get_option(f"run:{name}") or None for name in _OPTIONS}
    return options | {"config_file": measurement.config.config_file or False}


def start(options: Json | None, path: Path) -> Any:
    if options is None:
        return None
    import coverage

    measurement = coverage.Coverage(data_file=str(path), data_suffix=False, **options)
    _expect_gaps(measurement)
    measurement.start()
    return measurement


def save(measurement: Any) -> None:
    """After each test, since the next one may end with the rank killed."""
    if measurement is not None:
        measurement.save()


def merge(folder: Path) -> None:
    """Add what the ranks of a job that has ended have measured."""
    for path in folder.glob("*.coverage") if (measurement := _current()) else ():
        (data := sys.modules["coverage"].CoverageData(str(path))).read()
        measurement.get_data().update(data)
