"""Puts other libraries' calls on refcomm."""
