"""`trace`: records a function's array operations and calls as a graph that can be replayed."""
