"""What watches a running job: the tracker, the watchdog, and the log."""
