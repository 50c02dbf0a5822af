"""A comparison as JSON, as text and as a page."""

from __future__ import annotations

from typing import Any

from rich.console import Console
from rich.text import Text

from torch_otel.report import compare, words
from torch_otel.report.compare.side import Side
from torch_otel.report.facts import profiles
from torch_otel.report.facts.places import Place
from torch_otel.report.present import blocks, charts, page, prose, summary
from torch_otel.report.present.blocks import tabulate, text
from torch_otel.report.present.summary import Json
from torch_otel.report.present.tables import Table

_WIDEST_FOR_NO_CHANGE = 0.1
_SIDES = ("baseline", "candidate")
_VISIBLE = 0.001


def summarize(baseline: Side, candidate: Side) -> Json:
    found = compare.compare(baseline, candidate)
    for name, side in zip(_SIDES, (baseline, candidate), strict=True):
        findings, bottlenecks, _, faults = summary.diagnose(side.analysis, side.loaded)
        said = [each.summary for kind in (faults, findings, bottlenecks) for each in kind]
        found[name]["diagnosis"] = said
    found["operators"] = _operators(
        *(profiles.summarize(s.analysis) for s in (baseline, candidate))
    )
    failed = "The candidate did not end well, so these are its steps until then. "
    return {"verdict": failed * found["candidate"]["failed"] + _verdict(found), **found}


def _operators(baseline: Json | None, candidate: Json | None) -> list[Json] | None:
    """Those that changed most, where both runs have a profile. A change is a share of the step."""
    if not (baseline and candidate):
        return None
    old, new = (
        {e["name"]: e["seconds_per_step"] for e in p["operators"]} for p in (baseline, candidate)
    )
    found = [
        {"name": name, "baseline": before, "candidate": after, "change": change}
        for name in old | new
        for before, after in [(old.get(name, 0.0), new.get(name, 0.0))]
        if abs(change := (after - before) / baseline["seconds_per_step"]) >= 10 * _VISIBLE
    ]
    return sorted(found, key=lambda each: -abs(each["change"]))[: words.SEVERAL]


def is_too_noisy(found: Json) -> bool:
    """Whether the interval takes in both no change and a large one."""
    changed = found["regressed"] or found["improved"]
    return not changed and max(map(abs, found["interval"])) > _WIDEST_FOR_NO_CHANGE


def render_text(found: Json, terminal: Console | None = None) -> str:
    parts: list[blocks.Block] = [text(found["verdict"], "bold"), Text(), *map(text, _about(found))]
    for table in _tables(found):
        parts += tabulate(table, terminal.width if terminal else None)
    if found["notes"]:
        parts += [Text(), *map(text, found["notes"])]
    return blocks.join(parts, terminal)


def render_page(found: Json, baseline: Side, candidate: Side) -> str:
    known = _visible_parts(found)
    seconds = {side: {part: each[side] for part, each in known.items()} for side in _SIDES}
    return page.template("comparison.html").render(
        found=found,
        about=_about(found),
        tables=_tables(found),
        shown_parts=known,
        steps=charts.steps_side_by_side(seconds) if known else None,
        step_times=charts.over_the_run(
            {"baseline": baseline.periods, "candidate": candidate.periods}
        ),
    )


def _verdict(found: Json) -> str:
    change, per = found["change"], found["per"].removesuffix("s")
    size = f"{abs(change):.1%} {'more' if change > 0 else 'less'} time per {per}"
    if found["interval"] is None:
        return f"The runs are too short to tell. The candidate took {size}."
    interval = "95% interval {:+.1%} to {:+.1%}".format(*found["interval"])
    if not (found["regressed"] or found["improved"]):
        lead = "The runs are too noisy to tell" if is_too_noisy(found) else "No change shows"
        return f"{lead}: {change:+.1%} in time per {per} ({interval})."
    part = found["cause"] or found["gained_in"]
    mainly = f", mainly in {part}" if part else ""
    lines = [each for each in found["lines"] or () if each["change"] / change >= 0.5]
    mainly += f", at {Place.of(lines[0]['where'])}" if lines else ""
    return f"The candidate is {'slower' if change > 0 else 'faster'}: it takes {size} ({interval}){mainly}."


def _about(found: Json) -> list[str]:
    lines = []
    for name in _SIDES:
        side, unit = found[name], found["per"]
        rate = f", {side['throughput'][unit]:,.1f} {unit}/s" if unit in side["throughput"] else ""
        lines.append(
            f"{words.sentence(name)} {side['run_id']}: world size {side['world_size']}, "
            f"{side['steps']} steps after warm-up, {words.seconds(side['step_time'])} a step{rate}."
        )
    if (efficiency := found["scaling_efficiency"]) is not None:
        sizes = " to ".join(str(found[name]["world_size"]) for name in _SIDES)
        lines.append(f"Scaling efficiency from {sizes} ranks: {efficiency:.0%}.")
    return lines + [
        f"In the {name}: {said}" for name in _SIDES for said in found[name]["diagnosis"][:1]
    ]


def _visible_parts(found: Json) -> dict[str, Json]:
    known = [(part, each) for part, each in found["parts"].items() if each]
    least = _VISIBLE * found["baseline"]["step_time"]
    return {part: each for part, each in known if max(each[side] for side in _SIDES) >= least}


def _tables(found: Json) -> list[Table]:
    def table(title: str, name: str, entries: list[tuple[str, Json]], footer: str) -> Table:
        rows = [
            [label, *(words.seconds(each[side]) for side in _SIDES), f"{each['change']:+.1%}"]
            for label, each in entries
        ]
        return Table(title, [name, *_SIDES, "change"], rows, 1, footer)

    parts = sorted(_visible_parts(found).items(), key=lambda item: -abs(item[1]["change"]))
    groups = [
        (f"{each['operation']}, {(each['role'] or 'unknown').replace('_', ' ')} group", each)
        for each in (found["groups"] or ())[: words.FEW]
    ]
    lines = [(prose.line_of_code(_short(each["where"])), each) for each in found["lines"] or ()]
    differences = [
        [each["name"], *(_value(each[s]) for s in _SIDES)] for each in found["differences"]
    ]
    per = found["per"].removesuffix("s")
    return [
        table(
            "Budget",
            "part",
            parts,
            f"Times are for one step. The changes are in time per {per}, and add up to the whole.",
        ),
        table("Waiting by group", "call", groups, "From traced steps."),
        table("Lines", "line", lines, "From samples of the stack, so they are rough."),
        table(
            "Operators",
            "operator",
            [(e["name"], e) for e in found["operators"] or ()],
            "From each run's profile.",
        ),
        Table("What differed", ["setting", *_SIDES], differences, 3),
    ]


def _short(place: Json) -> Json:
    name = str(Place.of(place)).rpartition(":")[0]
    return place | {"file": name, "code": words.first_line(place["code"] or "", 40)}


def _value(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
