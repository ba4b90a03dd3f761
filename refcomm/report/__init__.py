"""Findings and timings as a page or a Perfetto trace, with alike ranks folded together."""
