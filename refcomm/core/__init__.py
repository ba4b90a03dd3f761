"""The one path of every call: view, plan, begin, check, start, end."""
