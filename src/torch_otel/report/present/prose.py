"""The report's sentences, for the terminal and the page alike."""

from __future__ import annotations

from collections import defaultdict

from torch_otel.report import words
from torch_otel.report.present.summary import Json

_PAST_START_UP = 200
"""In fewer steps, our cost is mostly that of starting, and of tracing all of the first ones."""


def entries(report: Json) -> list[Json]:
    """The faults, findings and bottlenecks in one shape, with the verdict's first."""
    bottlenecks = [{**each, "kind": "bottleneck", "stacks": {}} for each in report["bottlenecks"]]
    faults = [{**e, "kind": "correctness", "stacks": {}} for e in report.get("correctness", ())]
    earlier = [each for restart in report["restarts"] for each in restart["findings"]]
    leading = [each for each in earlier if report["verdict"].endswith(each["summary"])][-1:]
    found = [
        {**each, "lines": _lines_of_code(each), "stacks": _stacks(each)}
        for each in (*faults, *report["findings"], *leading, *bottlenecks)
    ]
    if faults:
        return [{**found[0], "summary": report["verdict"]}, *found[1:]]
    found.sort(key=lambda each: not report["verdict"].endswith(each["summary"]))
    if found and report["verdict"].endswith(found[0]["summary"]):
        found[0]["summary"] = report["verdict"]
    return found


def line_of_code(place: Json) -> str:
    code = f": {place['code']}" if place["code"] else ""
    return f"{place['file']}:{place['line']}, in {place['function']}{code}"


def _lines_of_code(entry: Json) -> list[str]:
    where = entry["where"] or {}
    if "file" in where:
        return [line_of_code(where)]
    ranks = defaultdict(list)
    for rank, place in where.items():
        ranks[line_of_code(place)].append(int(rank))
    lines = [f"{words.rank_list(each)} at {text}" for text, each in ranks.items()]
    if len(lines) > words.SEVERAL:
        lines[words.SEVERAL - 1 :] = [f"{len(lines) - words.SEVERAL + 1} more lines are in --json."]
    return lines


def _stacks(entry: Json) -> dict[str, str]:
    """By the ranks that have it, so that each shows once."""
    same = entry.get("same_stack", {})
    return {
        words.sentence(words.rank_list(same.get(rank, [int(rank)]))): stack
        for rank, stack in entry["stacks"].items()
    }


def budget_heading(budget: Json) -> str:
    outside = f"{words.seconds(budget['setup'])} before and after the steps"
    if budget["restart"]:
        outside += f" and {words.seconds(budget['restart'])} of restarts"
    if budget.get("stalled"):
        outside += f" and {words.seconds(budget['stalled'])} hung"
    return (
        f"Time: {words.seconds(budget['wall'])} from the first step to the last. "
        f"Goodput: {budget['goodput']:.0%}, with {outside}."
    )


def budget_shares(budget: Json) -> dict[str, float]:
    """The parts that are large enough to show, the largest first."""
    shares = sorted(((s / budget["wall"], p) for p, s in budget["parts"].items()), reverse=True)
    return {part: share for share, part in shares if share >= 0.005}


def about_the_run(report: Json) -> list[str]:
    flops = report["flops"]
    lines = [e["summary"] for e in report["restarts"] if e["summary"] not in report["verdict"]]
    if len(segments := report.get("segments", ())) > 1:
        firsts = ", ".join(str(each["first_step"]) for each in segments[: words.SEVERAL])
        more = ", ..." * (len(segments) > words.SEVERAL)
        lines.append(f"The run has {len(segments)} segments, which begin at steps {firsts}{more}.")
    if flops:
        rate = f"{flops['per_second_per_rank'] / 1e12:.3g} TFLOP/s a rank ({flops['source']})"
        use = "Set OTEL_PYTHON_TORCH_PEAK_FLOPS for its share of the peak"
        if flops["utilization"] is not None:
            use = f"That is {flops['utilization']:.1%} of the device's peak"
        lines.append(f"FLOPs: {rate}. {use}.")
    if (cost := report.get("overhead")) and report["steps"] >= _PAST_START_UP:
        used = words.seconds(cost["seconds_per_step"])
        lines.append(f"torch-otel used {used} of CPU a step, which is {cost['share']:.1%} of one.")
    return lines + _layout_lines(report)


def _layout_lines(report: Json) -> list[str]:
    lines, layout, pipeline, replay = [], report["layout"], report["pipeline"], report["replay"]
    if any(size > 1 for name, size in layout.items() if name != "data"):
        sizes = ", ".join(f"{name} {size}" for name, size in layout.items() if size > 1)
        inferred = any(group["inferred"] for group in report["groups"])
        lines.append(f"Layout: {sizes}{' (inferred from the traffic)' if inferred else ''}.")
    if pipeline and pipeline["bubble"] is not None:
        count = pipeline["microbatches"]
        split = (
            words.count(count, "microbatch", "es") if count else "an unknown number of microbatches"
        )
        shape = f"{pipeline['stages']} stages and {split}"
        theory = pipeline["theoretical_bubble"]
        lines.append(
            f"Pipeline: {pipeline['schedule'] or 'an unknown schedule'} with {shape}. The bubble is "
            f"{pipeline['bubble']:.0%}"
            + ("." if theory is None else f", and in theory {theory:.0%}.")
        )
    if replay and replay["ideal"] is not None:
        lines.append(
            f"Replay: a step takes {words.seconds(replay['actual'])} and replays within "
            f"{abs(replay['error']):.1%}. With even work it would take {words.seconds(replay['ideal'])}."
        )
    return lines


def plan_lines(plan: Json) -> list[str]:
    if plan["failure"]:
        return list(plan["failure"])
    lines = [
        f"Plan {plan['fingerprint']}: {plan['table_count']} tables, {plan['proposals']} proposals "
        f"in {words.seconds(plan['seconds'])}."
    ]
    if plan["fullest_rank"] is not None:
        lines.append(
            f"The fullest rank is {plan['fullest_rank']}, with {plan['imbalance']:.2f} times the mean "
            f"{plan['tier'].upper()}."
        )
    if plan["pipelines"]:
        lines.append(f"Pipeline: {', '.join(plan['pipelines'])}.")
    return lines + [f"Warning: {warning}" for warning in plan["warnings"]]
