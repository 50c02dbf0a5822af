"""Turns what format 1 recorded into today's rows and totals. Nothing else knows of that format.

Its rows rode on spans, as an array of seconds for each column. The earliest builds wrote fewer
columns, and no totals.
"""

from __future__ import annotations

from typing import Any

from torch_otel.model import names, step_table
from torch_otel.report.collected import value_types
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Rank, Run, Totals

_HISTORY = "pytorch.history."
_TYPES = {
    "step": value_types.INTEGERS,
    "sequence": value_types.INTEGERS,
    "group": value_types.TEXTS,
}


def convert(run: Run, number: int, span: Span, *, ends_a_step: bool) -> None:
    """For a span that doesn't say that it is of a later format. It takes the rows off the span."""
    found, rank = span.attributes, run.ranks[number]
    columns = {
        (name := key.removeprefix(_HISTORY)): value_types.as_type(
            _TYPES.get(name, value_types.NUMBERS), key, found.pop(key)
        )
        for key in list(found)
        if key.startswith(_HISTORY)
    }
    rowless = (
        n for key, n in found.items() if key.startswith((names.RUN_UNMEASURED, names.RUN_SHADOWED))
    )
    rank.steps_without_rows = max(rank.steps_without_rows, int(sum(rowless)))
    if columns:
        run.is_itemized &= "waiting" in columns
        run.add_block(number, _block(columns, alone=run.world_size == 1))
    if ends_a_step and (step := found[names.STEP_NUMBER]) not in columns.get("step", ()):
        gap, seconds = (step_table.ticks(s) for s in (found.get(names.STEP_GAP, 0), span.seconds))
        row = {"format": 1, "step": [step], "unmeasured": 1, "gap": gap, "unknown": gap + seconds}
        run.add_block(number, step_table.from_object(row))
    if (columns or ends_a_step) and names.RUN_DURATION not in found:
        _estimate_totals(rank, span, columns, ends_a_step=ends_a_step)


def _block(columns: dict[str, list[Any]], *, alone: bool) -> step_table.Block:
    times = {name: values for name, values in columns.items() if name not in _TYPES}
    periods = [sum(pair) for pair in zip(times["duration"], times["gap"], strict=True)]
    own = zip(*(times[name] for name in names.CAUSES), strict=True)
    rest = [period - sum(parts) for period, parts in zip(periods, own, strict=True)]
    if "waiting" not in times:  # it can't be told from checkpoints and evaluation
        times["unknown" if alone else "waiting"] = rest
    # Evaluation in mid-step was in neither, and is now in the gap.
    whole = zip(*(times[name] for name in step_table.PARTS if name in times), strict=True)
    times["gap"] = [sum(each) - s for each, s in zip(whole, times["duration"], strict=True)]
    fields = {name: list(map(step_table.ticks, values)) for name, values in times.items()}
    return step_table.from_object(
        {**columns, **fields, "format": 1, "on_device": int("device_idle" in columns)}
    )


def _estimate_totals(
    rank: Rank, span: Span, columns: dict[str, list[Any]], *, ends_a_step: bool
) -> None:
    """The mean items of a traced step, for every step.

    Traced steps' own durations won't do: a slow step is traced for being slow.
    """
    tally = rank.tally
    tally["steps"] += len(columns.get("step", ()))
    tally["seconds"] += sum(columns.get("duration", ())) + sum(columns.get("gap", ()))
    tally["traced"] += ends_a_step
    tally.update({key: n for key, n in span.attributes.items() if key.startswith(names.STEP_ITEMS)})
    items = {
        key.removeprefix(names.STEP_ITEMS): count * tally["steps"] / max(tally["traced"], 1)
        for key, count in tally.items()
        if key.startswith(names.STEP_ITEMS)
    }
    if tally["steps"] and (rank.totals is None or rank.totals.is_estimate):
        rank.totals = Totals(0, tally["seconds"], items, is_estimate=True)
