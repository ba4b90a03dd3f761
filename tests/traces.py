"""Reads a Chrome trace as a viewer would, and insists that it is valid."""

import json
from collections import defaultdict


def nanoseconds(microseconds):
    return round(1000 * microseconds)


def read_trace(path):
    """The slices of calls, and the pairs of them that a flow links."""
    events = json.loads(path.read_text(), parse_constant=lambda name: 1 / 0)["traceEvents"]
    tracks, flows = defaultdict(list), defaultdict(dict)
    for event in events:
        if event["ph"] == "X":
            start = nanoseconds(event["ts"])
            assert start >= 0 and event["dur"] > 0
            tracks[event["pid"], event["tid"]].append((start, start + nanoseconds(event["dur"]), event))
    for slices in tracks.values():
        enclosing = []
        for start, end, event in sorted(slices, key=lambda item: item[0]):
            enclosing = [until for until in enclosing if until > start]
            assert all(end <= until for until in enclosing) and len(enclosing) == (event["cat"] == "wait"), event
            enclosing.append(end)
    assert set(tracks) == {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    for event in events:
        if event["ph"] in "sf":
            moment = nanoseconds(event["ts"])
            (owner,) = (item for start, end, item in tracks[event["pid"], event["tid"]] if start <= moment <= end)
            assert flows[event["id"]].setdefault(event["ph"], (moment, owner))[1] is owner
    assert all(flow["s"][0] <= flow["f"][0] for flow in flows.values())
    calls = [event for event in events if event["ph"] == "X" and event["cat"] != "wait"]
    return calls, [(flow["s"][1], flow["f"][1]) for flow in flows.values()]
