"""Chooses a transport for a call, and wraps its calls where data must be cut up, packed or converted."""
