"""Imports point only to earlier layers."""

import ast

from tests.jobs import ROOT

LAYERS = [
    "_version errors ranks config",
    "ops",
    "records",
    "analysis",
    "buffers",
    "backends",
    "monitor",
    "transfer progress routing breakage",
    "riding",
    "planning work",
    "messages",
    "process_group",
    "shortcuts launch",
    "runtime lifecycle",
    "world",
    "api",
    "lazy",
    "intercept",
    "__init__",
    "torch doctor batch",
    "bench",
    "cli",
    "__main__",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imports(tree):
    """The modules that are imported when the code runs, so not those for annotations alone."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imports(node)


def test_layers():
    for path in (ROOT / "refcomm").rglob("*.py"):
        own = path.relative_to(ROOT / "refcomm").parts[0].removesuffix(".py")
        for name in imports(ast.parse(path.read_text())):
            package, _, rest = name.partition(".")
            if package == "mpi4py":
                assert DEPTH[own] >= DEPTH["backends"], f"{path} needs MPI"
            if package == "refcomm" and (other := rest.partition(".")[0]) != own:
                assert DEPTH.get(other, DEPTH["__init__"]) < DEPTH[own], f"{path} imports {name}"
