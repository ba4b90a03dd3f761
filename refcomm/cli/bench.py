"""Time collectives and check their values, with the flags and columns of nccl-tests.

Run it under a launcher: `mpiexec -n 2 refcomm bench all_reduce -b 8 -e 64M -f 8 --compare`.
Exits 0, 1 if a value was wrong or a call failed, or 2 for a bad argument.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import refcomm
from refcomm.config import parse_size
from refcomm.ops import ReduceOp
from refcomm.records.model import Json
from refcomm.tools.bench import output
from refcomm.tools.bench.cases import HALO_EXCHANGE, NEEDS, OPERATIONS, PING_PONG, UFUNCS, WAYS, Case

_DTYPES = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
_REDUCE_OPS = {op.name.lower(): op for op in UFUNCS}
# As nccl-tests and older versions of PyTorch spell them.
_SPELLINGS = {
    **{"half": "float16", "float": "float32", "double": "float64", "prod": "product"},
    **{"alltoall": "all_to_all_single", "sendrecv": "ping_pong", "pingpong": "ping_pong"},
    **{"allreduce": "all_reduce", "allgather": "all_gather_single", "reducescatter": "reduce_scatter_single"},
    **{"all_gather_into_tensor": "all_gather_single", "reduce_scatter_tensor": "reduce_scatter_single"},
}
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = f"{', '.join(OPERATIONS)} or all (default: all_reduce)"
    add("collectives", nargs="*", type=_among(list(OPERATIONS)), metavar="COLLECTIVE", help=names)
    add("-b", "--minbytes", type=_size, metavar="SIZE", help="the first size, such as 8, 64K or 1M (default: 8)")
    add("-e", "--maxbytes", type=_size, metavar="SIZE", help="the last size (default: 64M)")
    add("-f", "--stepfactor", type=_at_least(2), default=2, metavar="N", help="from one size to the next (default: 2)")
    add("--sizes", type=lambda text: [*map(_size, text.split(","))], metavar="SIZE,...", help="instead of -b, -e, -f")
    add("-n", "--iters", type=_at_least(1), metavar="N", help="calls in a round (default: those that take 10 ms)")
    add("-w", "--warmup_iters", type=_at_least(0), default=5, metavar="N", help="calls before timing (default: 5)")
    add("--rounds", type=_at_least(1), default=9, metavar="N", help="rounds, of which the median counts (default: 9)")
    add("-d", "--datatype", type=_among(_DTYPES), default="float32", help="such as int8, half or all (default: float)")
    add("-o", "--op", type=_among(list(_REDUCE_OPS)), default="sum", help="sum (default), prod, min, max, avg or all")
    add("-r", "--root", type=_at_least(0), default=0, metavar="RANK", help="the root of rooted calls (default: 0)")
    add("--ways", action="store_true", help=f"time the ways of calling: {', '.join(WAYS)}")
    add("--backend", choices=["mpi", "ucc"], help="instead of REFCOMM_BACKEND")
    add("--async", action="store_true", dest="is_async", help="make each call with async_op=True, and wait for it")
    add("--compare", action="store_true", help="also time plain mpi4py, and gloo if PyTorch is installed")
    add("--no-gloo", action="store_true", help="compare with mpi4py only")
    add("--json", type=Path, metavar="FILE", help="write the results")
    add("--plot", type=Path, metavar="FILE", help="draw them as .png, .svg or .pdf, which needs matplotlib")
    # Or their values would be taken for collectives.
    add(*(f"-{letter}" for letter in "acgimptzG"), type=_not_offered, dest="lacking", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    try:
        sizes, dtypes = _sizes(options), _dtypes(options)
        _check_plot(options.plot)
        if options.ways and (options.collectives or options.is_async):
            raise ValueError("--ways chooses its own calls, so it takes no collective and no --async")
        # This starts MPI, with refcomm's own error if there is none.
        refcomm.init_process_group(options.backend)
    except ValueError as error:
        return _refuse(error)
    except refcomm.DistError as error:
        _refuse(error)
        return 1
    from refcomm.tools.bench import timing

    is_first = refcomm.get_rank() == 0

    def show(text: str) -> None:
        if is_first:
            print(text, flush=True)

    problems = [_find_problem(options) if is_first else None]
    refcomm.broadcast_object_list(problems, 0)
    if problems[0]:
        return _refuse(problems[0]) if is_first else 2
    with timing.job(["mpi4py", "gloo"][: options.compare * (2 - options.no_gloo)]) as job:
        rows: list[Json] = []
        report = {"version": 1, **job, "async": options.is_async, "results": rows}
        method = timing.Method(job["compared"], options.rounds, options.iters, options.warmup_iters, options.is_async)
        show(f"# refcomm {job['refcomm']}: {output.title(report)}")
        for case in dict.fromkeys(_cases(options, sizes, dtypes, job["ranks"])):
            if not rows or rows[-1]["op"] != case.name:
                show(output.heading(case.name, method.rivals))
            rows.append(timing.measure(case, method))
            show(output.line(rows[-1], method.rivals))
    wrong = sum(row["wrong"] for row in rows)
    show(f"#\n# Wrong values: {wrong} {'FAILED' if wrong else 'OK'}")
    if is_first and options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if is_first and options.plot:
        output.plot(report, options.plot)
    return 1 if wrong else 0


def _cases(options: argparse.Namespace, sizes: list[int], dtypes: list[np.dtype[Any]], ranks: int) -> Iterator[Case]:
    if options.ways:
        from refcomm.tools.bench.libraries import all_have

        for way, (op, _) in WAYS.items():
            if all(map(all_have, NEEDS.get(way, ()))) and (op not in (PING_PONG, HALO_EXCHANGE) or ranks > 1):
                for package in NEEDS.get(way, ()):
                    importlib.import_module(package)
                yield from (Case.of_way(way, size, ranks, options.root) for size in sizes)
        return
    for names in options.collectives or [["all_reduce"]]:
        for op in map(OPERATIONS.__getitem__, names):
            for dtype in dtypes[:1] if op.pattern == "barrier" else dtypes:
                for how in map(_REDUCE_OPS.get, options.op if op.reduces else [""]):
                    if not (how is ReduceOp.AVG and dtype.kind in "iu") and not (op is PING_PONG and ranks == 1):
                        yield from (Case.of_size(op, dtype, how, size, ranks, options.root) for size in sizes)


def _sizes(options: argparse.Namespace) -> list[int]:
    first, last = options.minbytes, options.maxbytes
    if options.ways and not (options.sizes or first or last):
        return [8]
    if options.sizes:
        if first or last:
            raise ValueError("expected either --sizes or -b and -e, got both")
        return list(options.sizes)
    sizes = [first or min(8, last or 8)]
    last = last or max(64 << 20, sizes[0])
    if sizes[0] > last:
        raise ValueError(f"expected -b to be at most -e, got {first} and {last}")
    while sizes[-1] * options.stepfactor <= last:
        sizes.append(sizes[-1] * options.stepfactor)
    return sizes


def _dtypes(options: argparse.Namespace) -> list[np.dtype[Any]]:
    names = list(options.datatype)
    if options.op == ["avg"] and "float" not in names[-1]:
        raise ValueError(f"-o avg: expected a float type, got {names[0]}")
    if "bfloat16" in names:
        if importlib.util.find_spec("ml_dtypes"):
            importlib.import_module("ml_dtypes")
        elif len(names) == 1:
            raise ValueError("-d bfloat16 needs the package ml_dtypes")
        else:
            names.remove("bfloat16")
    return [np.dtype(name) for name in names]


def _check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"--plot: expected a name that ends in one of {', '.join(_PLOT_FORMATS)}, got {path}")
    if path and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def _find_problem(options: argparse.Namespace) -> str | None:
    """What shows only once the ranks have started, and should not show only after a long run."""
    ranks = refcomm.get_world_size()
    if options.root >= ranks:
        return f"-r: expected a rank below {ranks}, got {options.root}"
    if ranks == 1 and [PING_PONG.name] in options.collectives:
        return "ping_pong needs two ranks; start it with mpiexec -n 2"
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            return f"{path}: expected a file that can be written, in a folder that exists"
    return None


def _refuse(problem: object) -> int:
    sys.stderr.write(f"refcomm bench: {problem}\n")
    return 2


def _size(text: str) -> int:
    if not (size := parse_size(text)):
        raise argparse.ArgumentTypeError(f"expected a positive size such as 8, 64K, 1M or 2G, got {text!r}")
    if size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise argparse.ArgumentTypeError(f"expected a size within this host's {memory >> 30} GiB, got {text!r}")
    return size


def _not_offered(text: str) -> None:
    raise argparse.ArgumentTypeError("not offered; arrays are on the host, and values are always checked")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, got {text!r}")
        return int(text)

    return parse


def _among(names: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        name = text.lower().replace("-", "_")
        name = _SPELLINGS.get(name, name)
        if name != "all" and name not in names:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(names)} or all, got {text!r}")
        return names if name == "all" else [name]

    return parse
