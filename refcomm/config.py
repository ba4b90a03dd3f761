"""The REFCOMM_* settings, parsed once at start-up."""

from __future__ import annotations

import json
import math
import numbers
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

Timeout = timedelta | float

PACKAGE_FOLDER = os.path.join(sys.modules["refcomm"].__path__[0], "")
MAX_BUFFER_SIZE = 1_000_000
# Ten years stands in for infinity, which JSON and integer clocks cannot hold.
NO_TIMEOUT = 3.2e8
# From `refcomm supervise` to the ranks. Over ssh, Open MPI passes on only the variables that have its prefix.
_SUPERVISOR = "OMPI_REFCOMM_SUPERVISOR"
_BACKENDS = ("mpi", "ucc")
_DEVICES = ("cpu", "cuda")
_CHECKS = frozenset(("lines", "buffers", "finite", "replicas"))
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class Settings:
    backend: str = "mpi"
    timeout: float = 1800.0
    warn_after: float = 60.0
    check: bool = True
    shared_memory: bool = True
    # The checks that REFCOMM_VERIFY names, and whether suspicions are looked for.
    verify: frozenset[str] = frozenset()
    suspects: bool = True
    directory: Path = Path("refcomm-runs")
    keep_records: bool = False
    buffer_size: int = 2000
    topology: str = "auto"
    segment_size: int | None = None
    gpu_transfer: str = "auto"
    ucc_library: str | None = None
    # Under `refcomm supervise`: the folder in which it leaves notes.
    control: Path | None = None

    @property
    def is_node_local(self) -> bool:
        return self.control is not None and self.directory != self.control.parent


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Parse the environment. A variable that is empty counts as unset."""
    given = {name: text.strip() for name, text in environ.items() if name.startswith("REFCOMM_")}

    def refuse(name: str, expected: str) -> ValueError:
        return ValueError(f"{name}: expected {expected}, got {given[name]!r}")

    def duration(name: str, default: float) -> float:
        try:
            return seconds(float(given.get(name) or default), name)
        except ValueError:
            raise refuse(name, "a positive number of seconds") from None

    def switch(name: str) -> bool:
        if (is_on := _SWITCH.get((given.get(name) or "1").lower())) is None:
            raise refuse(name, "0 or 1")
        return is_on

    size = given.get("REFCOMM_BUFFER_SIZE") or str(Settings.buffer_size)
    if not (size.isdecimal() and 1 <= int(size) <= MAX_BUFFER_SIZE):
        raise refuse("REFCOMM_BUFFER_SIZE", f"a whole number from 1 to {MAX_BUFFER_SIZE}")
    topology = (given.get("REFCOMM_TOPOLOGY") or Settings.topology).lower()
    if topology not in ("auto", "network"):
        raise refuse("REFCOMM_TOPOLOGY", "auto or network")
    segment = given.get("REFCOMM_SEGMENT_SIZE")
    segment_size = parse_size(segment) if segment else None
    if segment and not 1 << 10 <= (segment_size or 0) <= 1 << 30:
        raise refuse("REFCOMM_SEGMENT_SIZE", "a size from 1K to 1G, such as 4M")
    gpu_transfer = (given.get("REFCOMM_GPU_TRANSFER") or Settings.gpu_transfer).lower()
    if gpu_transfer not in ("auto", "direct", "staged"):
        raise refuse("REFCOMM_GPU_TRANSFER", "auto, direct or staged")
    backend = (given.get("REFCOMM_BACKEND") or Settings.backend).lower()
    backends_by_device(backend, "REFCOMM_BACKEND")
    verify, suspects = parse_checks(given.get("REFCOMM_VERIFY", ""))
    directory, keep_records, control = supervision(environ)
    return Settings(
        backend=backend,
        timeout=duration("REFCOMM_TIMEOUT", Settings.timeout),
        warn_after=duration("REFCOMM_WARN_AFTER", Settings.warn_after),
        # Lines are compared as a part of the check.
        check=switch("REFCOMM_CHECK") or "lines" in verify,
        shared_memory=switch("REFCOMM_SHARED_MEMORY"),
        verify=verify,
        suspects=suspects,
        directory=expanded(directory or given.get("REFCOMM_DIR") or Settings.directory, "REFCOMM_DIR"),
        keep_records=keep_records or bool(given.get("REFCOMM_DIR")),
        buffer_size=int(size),
        topology=topology,
        segment_size=segment_size,
        gpu_transfer=gpu_transfer,
        ucc_library=given.get("REFCOMM_UCC_LIBRARY") or None,
        control=Path(control) if control else None,
    )


def parse_checks(text: str, name: str = "REFCOMM_VERIFY") -> tuple[frozenset[str], bool]:
    """The checks in a list such as "lines,finite", and whether suspicions are on."""
    words = set(text.lower().replace(",", " ").split())
    if words == {"none"}:
        return frozenset(), False
    if not words <= _CHECKS | {"all"}:
        expected = "some of lines, buffers, finite and replicas, with commas between them, or all, or none alone"
        raise ValueError(f"{name}: expected {expected}, got {text!r}")
    return _CHECKS if "all" in words else frozenset(words), True


def expanded(folder: str | Path, name: str) -> Path:
    try:
        return Path(folder).expanduser().absolute()
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{name}: expected a path that can be expanded, got {str(folder)!r} ({error})") from None


def supervision(environ: Mapping[str, str] = os.environ) -> tuple[str, bool, str]:
    """The folder for records, whether to keep them, and the control folder; all empty if there is no supervisor."""
    directory, keep_records, control = json.loads(bytes.fromhex(environ.get(_SUPERVISOR, "")) or '["", false, ""]')
    return directory, keep_records, control


def must_agree(settings: Settings) -> dict[str, object]:
    """The settings that decide which calls a rank makes of the library."""
    return {
        "REFCOMM_BACKEND": ",".join(map(":".join, backends_by_device(settings.backend).items())),
        "REFCOMM_CHECK": int(settings.check),
        "REFCOMM_VERIFY": ",".join(sorted(settings.verify)) or ("unset" if settings.suspects else "none"),
        "REFCOMM_SHARED_MEMORY": int(settings.shared_memory),
        "REFCOMM_TOPOLOGY": settings.topology,
        "REFCOMM_SEGMENT_SIZE": settings.segment_size or "unset",
    }


def supervised_environment(settings: Settings, control: Path, directory: Path) -> dict[str, str]:
    """What makes ranks write their records to `directory`, and heed the notes in `control`."""
    # As hexadecimal, because some launchers put the environment on a shell's command line.
    return {_SUPERVISOR: json.dumps([str(directory), settings.keep_records, str(control)]).encode().hex()}


def seconds(timeout: object, name: str = "timeout", *, allow_zero: bool = False) -> float:
    """Turn a timedelta or a number into seconds."""
    if isinstance(timeout, timedelta):
        value = timeout.total_seconds()
    elif isinstance(timeout, numbers.Real) and not isinstance(timeout, bool):
        value = float(timeout)
    else:
        raise TypeError(f"{name}: expected a timedelta or a number of seconds, got {timeout!r}")
    if math.isnan(value) or value < 0 or (value == 0 and not allow_zero):
        raise ValueError(f"{name}: expected a positive duration, got {timeout!r}")
    return min(value, NO_TIMEOUT)


def parse_size(text: str) -> int | None:
    """The bytes in "8", "64K" or "1.5 MiB"."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMG])I?)?B?", text.strip().upper())
    return int(float(match[1]) * 1024 ** " KMG".index(match[2] or " ")) if match else None


def backends_by_device(backend: object, name: str = "backend") -> dict[str, str]:
    """Parse "ucc" or "cpu:mpi,cuda:ucc". A device that is not named uses MPI."""
    expected = 'expected "mpi", "ucc" or one for each device, as in "cpu:mpi,cuda:ucc"'
    if not isinstance(backend, str):
        raise TypeError(f"{name}: {expected}, got {backend!r}")
    text = backend.lower().replace(" ", "")
    if text in _BACKENDS:
        return dict.fromkeys(_DEVICES, text)
    chosen: dict[str, str] = {}
    for part in text.split(","):
        device, _, library = part.partition(":")
        if device not in _DEVICES or library not in _BACKENDS or device in chosen:
            raise ValueError(f"{name}: {expected}, got {backend!r}")
        chosen[device] = library
    return dict.fromkeys(_DEVICES, "mpi") | chosen
