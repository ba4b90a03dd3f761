"""Notices stalls, gathers a verdict, and decides when a job is ended."""
