"""Reads the step table as docs/reference/telemetry.md tells a user to, with none of the product's code."""

import json

_NOT_TIMES = ("step", "group", "sequence", "samples", "tokens", "unmeasured", "on_device")
_PARTS = ("data", "forward", "backward", "optimizer", "gc", "other", "graph", "waiting")
_PARTS += ("checkpoint", "evaluation", "compilation", "paused", "unknown")


def column_of(blocks, name):
    """Of the measured steps, with times in seconds. `duration` is the step without its gap."""
    rows = sorted((row for text in blocks for row in rows_of(text)), key=lambda row: row["step"])
    return [_value(row, name) for row in rows if not row.get("unmeasured")]


def rows_of(text):
    block = json.loads(text)
    return [
        {name: each[index] if isinstance(each, list) else each for name, each in block.items()}
        for index in range(len(block["step"]))
    ]


def _value(row, name):
    if name == "duration":
        return sum(_value(row, part) for part in _PARTS) - _value(row, "gap")
    return row.get(name, 0) if name in _NOT_TIMES else row.get(name, 0) / 1e6
