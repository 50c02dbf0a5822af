"""One rank's step in full, packed into a single attribute so that no cap on spans can cut it."""

from __future__ import annotations

import base64
import itertools
import json
import zlib
from typing import Any, NamedTuple

_MOST_BYTES = 16 * 2**20
_TICKS_A_SECOND = 1e6


class Request(NamedTuple):
    """What many of a step's calls have in common."""

    operation: str
    group: str
    peer: int | None
    origin: str
    size: int


class Outline(NamedTuple):
    """What the driving thread, or its compute stream, did. Times are seconds from the step's start."""

    seconds: float
    phases: list[tuple[str, float, float]]
    """Each one's kind, start and end. A kind is a phase's name, and may go on after a dot."""
    calls: list[tuple[Request, int, float, float | None]]
    """In the order of issue, each one's sequence number, start, and end if that was seen."""
    waits: list[tuple[float, float, list[int]]]
    """Each one's start and end, and the places in `calls` of those that it was for."""


def pack(outline: Outline) -> str:
    """Columns of differences repeat themselves from layer to layer, so they compress well."""
    requests: dict[Request, int] = {}
    phases, calls, waits = outline.phases, outline.calls, outline.waits
    last_sequence: dict[int, int] = {}
    chosen, strides = [], []
    for request, sequence, _, _ in calls:
        chosen.append(index := requests.setdefault(request, len(requests)))
        strides.append(sequence - last_sequence.get(index, 0))
        last_sequence[index] = sequence
    columns = {
        "length": _ticks(outline.seconds),
        "phases": [[kind for kind, _, _ in phases], *_spans([p[1:] for p in phases])],
        "calls": [chosen, strides, *_spans([call[2:] for call in calls])],
        "requests": list(requests),
        "waits": [
            *_spans([wait[:2] for wait in waits]),
            _differences([i for w in waits for i in w[2]]),
        ],
        "waited_for": [len(wait[2]) for wait in waits],
    }
    text = json.dumps(columns, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def unpack(text: str) -> Outline:
    """Raises `ValueError` for one that is damaged, as when a backend has cut long attributes."""
    try:
        return _read(
            json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES))
        )
    except (zlib.error, TypeError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"not a step's outline: {error!r}") from None


def is_whole(text: str) -> bool:
    """Much quicker than unpacking it."""
    try:
        reader = zlib.decompressobj()
        reader.decompress(base64.b64decode(text), _MOST_BYTES)
    except (zlib.error, ValueError):
        return False
    return reader.eof


def _read(columns: dict[str, Any]) -> Outline:
    requests = [
        Request(str(name), str(group), None if peer is None else int(peer), str(origin), int(size))
        for name, group, peer, origin, size in columns["requests"]
    ]
    kinds, *times = columns["phases"]
    phases = [(str(k), a, b or a) for k, (a, b) in zip(kinds, _unspan(*times), strict=True)]
    chosen, strides, *times = columns["calls"]
    last_sequence, calls = [0] * len(requests), []
    for index, stride, (start, end) in zip(chosen, strides, _unspan(*times), strict=True):
        sequence = last_sequence[index] = last_sequence[index] + stride
        calls.append((requests[index], sequence, start, end))
    *times, differences = columns["waits"]
    places = list(itertools.accumulate(differences))
    if places and not (min(places) >= 0 and max(places) < len(calls) and type(sum(places)) is int):
        raise ValueError("a wait names a call that isn't there")
    ends = list(itertools.accumulate(columns["waited_for"], initial=0))
    waits = [
        (start, end or start, places[first:last])
        for (start, end), (first, last) in zip(
            _unspan(*times), itertools.pairwise(ends), strict=True
        )
    ]
    return Outline(columns["length"] / _TICKS_A_SECOND, phases, calls, waits)


def _ticks(seconds: float) -> int:
    return round(seconds * _TICKS_A_SECOND)


def _differences(numbers: list[int]) -> list[int]:
    return [later - earlier for earlier, later in itertools.pairwise([0, *numbers])]


def _spans(spans: list[Any]) -> tuple[list[int], list[int]]:
    """Starts as differences, and lengths. A length of -1 is an end that wasn't seen."""
    starts = [_ticks(start) for start, _ in spans]
    ends = (None if end is None else _ticks(end) for _, end in spans)
    lengths = [
        -1 if end is None else max(end - at, 0) for at, end in zip(starts, ends, strict=True)
    ]
    return _differences(starts), lengths


def _unspan(differences: list[int], lengths: list[int]) -> list[tuple[float, float | None]]:
    return [
        (start / _TICKS_A_SECOND, None if length < 0 else (start + length) / _TICKS_A_SECOND)
        for start, length in zip(itertools.accumulate(differences), lengths, strict=True)
    ]
