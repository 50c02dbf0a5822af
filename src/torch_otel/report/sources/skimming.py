"""Chooses what to read of a run's files, so that reading takes no longer as the run grows.

Traces are samples, so the first and the last will do. Roll-ups stand in for the earlier steps.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from pathlib import Path

from torch_otel.model import names
from torch_otel.report.sources import listing

_MOST_BYTES = 24 * 2**20
"""Of traces, and again of steps, from all ranks together."""
_LEAST_BYTES = 2**16
"""Of one rank. Its roll-ups are at most half of this behind its steps."""


def bytes_to_skip(sizes: dict[Path, int]) -> dict[Path, range]:
    """`sizes` has one run's files, each rank's in the order in which it wrote them."""
    by_stem: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in sizes:
        if (found := listing.stem_and_kind(path)) and path.suffix in (".jsonl", ".ndjson"):
            by_stem[found[0]][found[1]].append(path)
    long_ones = [kinds for kinds in by_stem.values() if "rollups" in kinds]
    skips = {}
    for kinds in long_ones:
        room = max(_MOST_BYTES // len(long_ones), _LEAST_BYTES)
        last_traces = max(room * 3 // 4, _bytes_with_the_last_steps(kinds["traces"]))
        for kind, head, tail in (("traces", room // 4, last_traces), ("steps", 0, room)):
            before, total = 0, sum(sizes[path] for path in kinds[kind])
            for path in kinds[kind]:
                skips[path] = range(max(head - before, 0), min(total - tail - before, sizes[path]))
                before += sizes[path]
    return skips


def _bytes_with_the_last_steps(parts: list[Path]) -> int:
    """However large they are, the layout and the replay need a rank's last two traced steps."""
    after, needed = 0, 2
    for path in parts[:-3:-1]:
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.seek(max(path.stat().st_size - _MOST_BYTES // 8, 0))
            at = len(text := file.read())
            while (at := text.rfind(names.STEP_GC.encode(), 0, at)) > 0:
                if not (needed := needed - 1):
                    return after + len(text) - text.rfind(b"\n", 0, at)
            after += len(text)
    return 0
