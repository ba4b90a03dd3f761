"""What is caught stays caught, and no correct twin raises an alarm. scripts/score_error_classes.py has the table."""

import pytest

from tests.error_classes import scoring

# In mode "all", on at least one MPI.
KNOWN_MISSES = {
    "call_before_init",
    "conflicting_accesses",
    "invalid_constructor_argument",
    "message_race",
    "missing_finalize",
    "receive_buffer_written",
    "window_memory_freed",
}
BATCHES = scoring.twin_batches(scoring.CLASSES)


@pytest.mark.parametrize("mode", scoring.MODES)
@pytest.mark.parametrize("batch", BATCHES)
def test_twins_are_silent(batch, mode, tmp_path):
    alarm, log = scoring.run_twins(BATCHES[batch], mode, tmp_path)
    assert not alarm, log


@pytest.mark.parametrize("name", [name for name in scoring.CLASSES if name not in KNOWN_MISSES])
def test_the_fault_is_caught(name, tmp_path):
    outcome, log = scoring.run_faulty(name, "all", tmp_path)
    assert outcome in scoring.CAUGHT, log


def test_the_sets_name_real_classes():
    assert not (KNOWN_MISSES | scoring.THREE_RANKS) - scoring.CLASSES.keys()


@pytest.mark.parametrize(
    ("status", "log", "outcome"),
    [
        (1, "refcomm: deadlock.\n  rank 0: at app.py:12", scoring.ERROR),
        (1, 'refcomm: rank 0 raised:\nTraceback (most recent call last):\n  File "/app.py", line 12,', scoring.ERROR),
        (0, "refcomm: warning: rank 0 at app.py:12", scoring.WARNING),
        (1, "refcomm: rank 0 at app.py:123", scoring.UNNAMED),
        (1, "refcomm: rank 0 exited.\nMPI failed at app.py:12", scoring.UNNAMED),
        (0, "refcomm: warning: at app.py:12", scoring.SILENT),
        (None, "refcomm: rank 0 at app.py:12", scoring.HANG),
    ],
)
def test_only_a_message_with_the_rank_and_the_line_counts(status, log, outcome):
    assert scoring.judge(status, log, "app.py:12") == outcome
