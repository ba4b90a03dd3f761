"""What is caught stays caught, and no correct twin raises an alarm. scripts/score_error_classes.py has the table."""

import pytest

from tests.error_classes import scoring

# In mode "all", on at least one MPI.
KNOWN_MISSES = {
    # Arguments
    "count_exceeds_buffer",
    "datatype_unlike_buffer",
    "derived_type_mismatch",
    "wrong_datatype_layout",
    # Buffers that MPI is using
    "collective_buffer_written",
    "overlapping_receives",
    "receive_buffer_written",
    "send_buffer_written",
    # Leaks
    "communicator_leak",
    "datatype_leak",
    "group_leak",
    "op_leak",
    "request_leak",
    "window_leak",
    # One-sided
    "access_outside_window",
    "conflicting_accesses",
    "epoch_never_closed",
    "false_fence_assertion",
    "origin_buffer_written",
    "target_type_mismatch",
    "window_memory_freed",
    # Order
    "call_before_init",
    "message_race",
    "missing_finalize",
    # Caught only where MPI raises, which one of Open MPI and MPICH does
    "access_without_epoch",
    "epoch_within_epoch",
    "invalid_constructor_argument",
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
