"""The sequence tracker: numbers each call, and is the only code that writes an entry."""
