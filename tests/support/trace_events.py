"""The rules of the Trace Event Format that Perfetto's importer drops events for breaking."""

from collections import defaultdict


def tracks(events):
    """By process, the names of its threads."""
    found = defaultdict(list)
    for event in events:
        if event["name"] == "thread_name":
            found[event["pid"]].append(event["args"]["name"])
    return found


def check(events):
    named = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    slices, flows = defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] != "M":
            assert (event["pid"], event["tid"]) in named
            assert event["ts"] >= 0
        if event["ph"] == "X":
            assert event["dur"] > 0
            slices[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        elif event["ph"] != "M":
            flows[event["id"]].append(event)
    for spans in slices.values():
        open_until = []
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            open_until = [each for each in open_until if each > start + 1e-4]
            assert all(end <= each + 1e-4 for each in open_until), "slices of a thread must nest"
            open_until.append(end)
    for flow in flows.values():
        assert "".join(e["ph"] for e in flow) == f"s{'t' * (len(flow) - 2)}f"
        assert [e["ts"] for e in flow] == sorted(e["ts"] for e in flow)
        for e in flow:
            assert any(start <= e["ts"] < end for start, end in slices[e["pid"], e["tid"]])
    return events
