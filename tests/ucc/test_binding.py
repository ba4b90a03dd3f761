"""The ctypes binding against the installed header, by way of the C compiler."""

import ctypes
import re
import subprocess

import pytest

from refcomm.transports.ucc import binding
from tests.jobs import compile_c

STRUCTS = ["LibParams", "OobColl", "ContextParams", "TeamParams", "CollBufferInfo", "CollBufferInfoV", "CollArgs"]
RENAMED = {"PRODUCT": "PROD", "complex64": "float32_complex", "complex128": "float64_complex", "cpu": "host"}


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


def of_version(major, minor):
    body = f"*a = {major}; *b = {minor}; *c = 0;"
    return f"void ucc_status_string() {{}} void ucc_get_version(unsigned *a, unsigned *b, unsigned *c) {{ {body} }}"


def test_a_later_minor_version_is_accepted(tmp_path):
    path = str(compile_c(tmp_path, of_version(1, 12), "-shared", "-fPIC"))
    assert binding.load(path)._name == path


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (of_version(1, 4), "is UCC 1.4.0"),
        (of_version(2, 5), "is UCC 2.5.0"),
        ("int unrelated;", "is not libucc"),
    ],
)
def test_a_library_that_the_binding_does_not_know(source, text, tmp_path):
    with pytest.raises(binding.UccError, match=text):
        binding.load(str(compile_c(tmp_path, source, "-shared", "-fPIC")))
