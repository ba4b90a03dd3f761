"""The ctypes binding against the installed header, by way of the C compiler."""

import ctypes
import os
import re
import subprocess
import sys

import pytest

from refcomm.transports.ucc import binding

STRUCTS = ["LibParams", "OobColl", "ContextParams", "TeamParams", "CollBufferInfo", "CollBufferInfoV", "CollArgs"]
RENAMED = {"PRODUCT": "PROD", "complex64": "float32_complex", "complex128": "float64_complex", "cpu": "host"}


def compile_c(folder, source, *options):
    (folder / "probe.c").write_text(source)
    command = [os.environ.get("CC", "cc"), f"-I{sys.prefix}/include", *options, "-o", "probe", "probe.c"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "probe"


def test_layouts_and_constants(tmp_path):
    expected = {"offsetof(ucc_coll_req_t, status)": 0, "sizeof(ucc_status_t)": ctypes.sizeof(ctypes.c_int)}
    for name in STRUCTS:
        struct, c_name = getattr(binding, name), "ucc" + re.sub("([A-Z])", r"_\1", name).lower() + "_t"
        expected[f"sizeof({c_name})"] = ctypes.sizeof(struct)
        for field, _ in struct._fields_:
            expected[f"offsetof({c_name}, {field})"] = getattr(struct, field).offset
            expected[f"sizeof((({c_name} *)0)->{field})"] = getattr(struct, field).size
    tables = {
        "COLL_TYPE": binding.COLLECTIVES,
        "DT": binding.DATATYPES,
        "OP": binding.OPS,
        "MEMORY_TYPE": binding.MEMORY_TYPES,
    }
    for prefix, table in tables.items():
        expected |= {f"UCC_{prefix}_{RENAMED.get(name, name).upper()}": value for name, value in table.items()}
    expected |= {
        f"UCC_{name}": value for name, value in vars(binding).items() if name.isupper() and isinstance(value, int)
    }
    lines = "".join(f'printf("%lld\\n", (long long)({expression}));\n' for expression in expected)
    probe = compile_c(tmp_path, f"#include <stddef.h>\n#include <ucc/api/ucc.h>\nint main(void) {{\n{lines}}}\n")
    actual = map(int, subprocess.check_output([probe]).split())
    assert dict(zip(expected, actual, strict=True)) == expected


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("void ucc_get_version(unsigned *a, unsigned *b, unsigned *c) { *a = 1; *b = 3; *c = 0; }", "is UCC 1.3.0"),
        ("int unrelated;", "is not libucc"),
    ],
)
def test_a_library_that_the_binding_does_not_know(source, text, tmp_path):
    with pytest.raises(binding.UccError, match=text):
        binding.load(str(compile_c(tmp_path, source, "-shared", "-fPIC")))
