"""Takes from spans what the layout and the replay are built on."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable

from torch_otel.model import names, ranks
from torch_otel.model.outline import Request
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Run, Stage

_request = functools.lru_cache(maxsize=65_536)(Request)  # equal calls share one object


def add_groups(run: Run, descriptions: Iterable[str]) -> None:
    for text in descriptions:
        if text not in run.described:
            run.described.add(text)
            described = json.loads(text)
            group = str(described["group"])
            run.members[group].update(ranks.unpack(described["ranks"]))
            if described.get("role") in names.ROLES:
                run.roles[group] = described["role"], str(described.get("source"))
            if dimension := described.get("mesh_dimension"):
                run.mesh_dimensions[group] = str(dimension)


def add_lane(run: Run, span: Span, rank: int, step: int) -> None:
    found = span.attributes
    if found.get(names.LOCAL_STAGES):
        run.ranks[rank].pipeline = Stage(
            str(found[names.SCHEDULE]),
            int(found[names.STAGE_COUNT]),
            int(found[names.MICROBATCH_COUNT]),
            list(map(int, found[names.LOCAL_STAGES])),
            int(found.get(names.STAGE_PARAMETERS, 0)),
        )
    packed = str(found.get(names.STEP_OUTLINE, ""))
    if step in run.window and (slot := run.traced_steps.slot(step, rank, len(packed))):
        slot.start, slot.end, slot.packed = span.start, span.end, packed or None
        slot.whole = not found.get(names.SPANS_OMITTED)


def add_phase(run: Run, span: Span, rank: int, step: int) -> None:
    if _needs_spans(run, rank, step) and (slot := run.traced_steps.slot(step, rank)):
        slot.phases.append((span.name, span.start, span.end))


def add_call(run: Run, span: Span, rank: int, step: int, *, timed: bool) -> None:
    found = span.attributes
    if found.get(names.GROUP_SIZE) == 1 or not _needs_spans(run, rank, step):
        return
    if slot := run.traced_steps.slot(step, rank):
        peer = found.get(names.PEER)
        request = _request(
            str(found[names.OPERATION]),
            str(found.get(names.GROUP, "")),
            None if peer is None else int(peer),
            str(found.get(names.ORIGIN, "other")),
            int(found.get(names.SIZE, 0)),
        )
        sequence = int(found.get(names.SEQUENCE, 0))
        slot.calls.append((request, sequence, span.start, span.end if timed else None))


def _needs_spans(run: Run, rank: int, step: int) -> bool:
    known = run.traced_steps.get(step, {}).get(rank)
    return known is None or known.packed is None
