"""The history of a group's lines, and what is concluded from it."""

import numpy as np
import pytest

from refcomm.analysis.lines import parting
from refcomm.records.lines import PAGE, Page, unpack
from refcomm.tracker.line_history import LineHistory
from refcomm.verify.loans import checksum


def course(letters):
    """A capital is a call with a root."""
    return [Page(0, 1, tuple(f"{'~' * letter.isupper()}{letter}.py:1#{letter}" for letter in letters))]


def history_of(lines):
    history = LineHistory()
    for line in lines:
        if len(history.recent) >= PAGE:
            history.turn_page()
        history.recent.append(line)
    return unpack(history.pages(len(lines)))


def test_a_loop_takes_one_page_however_long_it_runs():
    pages = history_of(["a#1", "b#2", "c#3"] * (10 * PAGE) + ["d#4"])
    assert [(page.number, page.repeats, len(page.lines)) for page in pages] == [(0, 30, PAGE), (30, 1, 1)]


def test_a_history_without_a_pattern_keeps_its_ends_and_says_so():
    lines = [f"{number}#{number}" for number in np.random.default_rng(0).integers(0, 3, 40 * PAGE)]
    one, other = history_of(lines), history_of(lines[: 20 * PAGE] + lines[20 * PAGE + 1 :])
    assert [page.number for page in one] == [*range(16), *range(23, 40)]
    assert "had parted, at the latest, at #1159" in parting({0: one, 1: other})


@pytest.mark.parametrize(
    ("one", "other", "texts"),
    [
        ("AB", "B", ["at #1", "rank 1 is a call behind"]),
        ("abcabcabc", "abccabc", ["at #4", "rank 1 is 2 calls behind"]),
        ("ababa", "ababz", ["at #5", "rank 1 is a step behind"]),
        ("xaxaxa", "yayaya", []),
        ("ABcd", "BAcd", []),
        ("abab", "aba", []),
    ],
    ids=["stray", "skipped", "left the loop", "fixed roles", "roots in turn", "only late"],
)
def test_parting(one, other, texts):
    said = parting({0: course(one), 1: course(other)})
    assert bool(said) == bool(texts) and all(text in said for text in texts), said


@pytest.mark.parametrize("count", [5, 4006, 100_000])
@pytest.mark.parametrize("change", [np.negative, np.flip, lambda values: np.roll(values, 1)])
def test_a_checksum_sees_signs_and_order(count, change):
    values = np.arange(1.0, count + 1)
    assert checksum(values) != checksum(change(values).copy())
