"""Findings and timings as a page, or as a Perfetto trace."""
