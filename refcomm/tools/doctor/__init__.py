"""`refcomm doctor`: gathers facts on every rank, judges them, and writes one report."""
