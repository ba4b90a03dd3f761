"""The public docstrings: they are complete, their examples are right, and the manual shows them."""

import inspect
import re

import pytest

import refcomm
from tests import docstrings, jobs

OBJECTS = docstrings.public_objects()


def assert_documents_its_parameters(value):
    """A program makes instances of only two of the classes."""
    text = inspect.cleandoc(value.__doc__ or "")
    assert text
    if inspect.isfunction(value) or value in (refcomm.P2POp, refcomm.CommTensor):
        arguments = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
        documented = re.findall(r"^    \*?(\w+): ", arguments, re.MULTILINE)
        assert documented == [name for name in inspect.signature(value).parameters if name != "self"]


@pytest.mark.parametrize(("setup", "ranks"), [(docstrings.USUAL, 2), (docstrings.FOUR_RANKS, 4)], ids=["2", "4"])
def test_the_examples_show_each_ranks_values(setup, ranks, tmp_path):
    job = jobs.run(ranks, ["-m", "tests.docstrings", setup], tmp_path, limit=300)
    failed = [name for name in docstrings.examples(setup) if job.output.count(f"passed: {name}\n") != ranks]
    assert job.status == 0 and not failed, job.output


def test_the_example_of_watch(tmp_path):
    pytest.importorskip("torch")
    from refcomm.torch import watch
    from tests.watch.harness import Watched, torchrun

    assert_documents_its_parameters(watch)
    with Watched(tmp_path, [*torchrun(2), "-m", "tests.docstrings", docstrings.TORCHRUN]) as job:
        job.wait(300)
    assert job.status == 0 and job.output.count("passed: watch\n") == 2, job.output


def test_a_wrong_value_fails_on_its_rank_only():
    text = ">>> rank + 1\n1  # rank 0\n3  # rank 1\n"
    assert not docstrings.failures("wrong", text, 0)
    assert "Expected:\n    3\nGot:\n    2" in docstrings.failures("wrong", text, 1)
    assert "Expected nothing" in docstrings.failures("wrong", text, 2)


def test_no_example_shows_a_rank_that_does_not_run():
    for setup, ranks in ((docstrings.USUAL, 2), (docstrings.FOUR_RANKS, 4)):
        for name, text in docstrings.examples(setup).items():
            assert all(int(rank) < ranks for _, rank in docstrings.ONE_RANKS_LINE.findall(text)), name


@pytest.mark.parametrize("name", OBJECTS)
def test_a_docstring_has_each_parameter_and_an_example(name):
    """A method may appear in the example of its class."""
    value, owner = OBJECTS[name], OBJECTS[name.partition(".")[0]]
    assert_documents_its_parameters(value)
    is_an_error = inspect.isclass(value) and issubclass(value, refcomm.DistError)
    assert is_an_error or ">>>" in value.__doc__ + owner.__doc__


def test_every_public_name_is_on_a_function_page():
    pages = [page.read_text() for page in (jobs.ROOT / "docs" / "reference" / "functions").glob("*.md")]
    shown = [(name, page) for page in pages for name in re.findall(r"^::: refcomm\.(\S+)$", page, re.MULTILINE)]
    returned = ["core.work.Future", "tracing.graph.Graph"]
    assert sorted(name for name, _ in shown) == sorted([*refcomm.__all__, "torch.watch", *returned])
    for name, page in shown:
        assert re.search(rf"^\| `([\w.]+\.)?{name.rpartition('.')[2]}` \|", page, re.MULTILINE), name
