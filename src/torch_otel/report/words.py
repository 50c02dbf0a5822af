"""Figures and ranks as people read them."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence

from torch_otel.model import ranks

FEW, SEVERAL, MANY = 4, 8, 32
"""How long a list may be: in a summary, in a finding, and in a table."""


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    if abs(value) >= 1:
        return f"{value:.2f} s" if value < 100 else f"{value:.0f} s"
    return (
        f"{value * 1e3:.{0 if abs(value) >= 0.09995 else 1 if abs(value) >= 0.000995 else 2}f} ms"
    )


def seconds_range(values: Collection[float]) -> str:
    low, high = seconds(min(values)), seconds(max(values))
    return low if low == high else f"{low} to {high}"


def duration(value: float) -> str:
    """Roughly, for a time that may be long."""
    for unit, length in (("hour", 3600), ("minute", 60)):
        if value >= 2 * length:
            return count(round(value / length), unit)
    return count(round(value), "second")


def moment(since_1970: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(since_1970))


def count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else ending}"


def size(value: float | None) -> str:
    if value is None:
        return "-"
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(value) < 1024 or unit == "TiB":
            break
        value /= 1024
    return f"{value:.{0 if unit == 'B' else 1}f} {unit}"


def bandwidth(value: float | None) -> str:
    return "-" if value is None else f"{size(value)}/s"


def rank_list(numbers: Collection[int]) -> str:
    text = ranks.pack(numbers).replace(",", ", ")
    if len(text) > 80:
        text = f"{text[:70].rpartition(',')[0]}, ... ({len(numbers)} in all)"
    return f"rank{'' if len(numbers) == 1 else 's'} {text}"


def spells(ranges: Sequence[Sequence[int]], *, ongoing: bool = False) -> str:
    """As in "from step 3 to step 9 and from step 20 on"."""
    told = [f"from step {first} to step {last}" for first, last in ranges]
    if ongoing:
        told[-1] = f"from step {ranges[-1][0]} on"
    return f"in {len(told)} spells, the last {told[-1]}" if len(told) > 3 else " and ".join(told)


def host_list(hosts: Collection[str]) -> str:
    return ", ".join(hosts) if len(hosts) <= 3 else f"{len(hosts)} hosts"


def activity(cause: str) -> str:
    """One of `names.OWN_TIME`, as a place that time is spent in."""
    places = {
        "gc": "garbage collection",
        "other": "work outside the phases",
        "graph": "a CUDA graph",
    }
    return places.get(cause, cause)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def first_line(text: str, most: int = 200) -> str:
    line = next(iter(text.strip().splitlines()), "")
    return line if len(line) <= most else line[: most - 3] + "..."


def printable(text: str) -> str:
    """The job's text must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
