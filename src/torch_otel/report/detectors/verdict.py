"""The sentence that leads the report, and the notes that qualify it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torch_otel.model import names
from torch_otel.model.profile_request import PROFILED
from torch_otel.report import arrays, words
from torch_otel.report.collected.run import EVERY_STEP
from torch_otel.report.detectors import correctness, thresholds
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.bottlenecks import cores
from torch_otel.report.facts import Analysis, profiles
from torch_otel.report.facts.steps import coverage
from torch_otel.report.facts.stops import stacks
from torch_otel.report.facts.stops.endings import standing_stalls, without_exit
from torch_otel.report.sources.attempts import Loaded

HEALTHY = "No rank is at fault: no straggler, hang, mismatch or failure."
STILL_RUNNING = "The job is still running, or was killed."
_CANNOT_TELL = {
    "dumps": "Flight Recorder's dumps show who waits for whom. They can't say what an absent rank was "
    "doing, which step it was in, or where the time went.",
    "traces": "A profiler's trace has a few steps, which it slows. It can't show the rest of the run, "
    "lines of code, throughput, or whether the job trains correctly.",
}
_UNMEASURED = {
    "cuda_graph": "collectives may have run inside a CUDA graph, where waiting can't be told from work",
    "no_device_timing": "the device was not timed, so waiting can't be told from work",
}


def without_findings(analysis: Analysis, loaded: Loaded) -> str:
    """An all-clear, but only as far as the data goes."""
    run = loaded.run
    if run.source == "dumps":
        return "These dumps show no call that a rank is waiting in, and no mismatch."
    if failed := _device_error(analysis):
        return f"{_ended(loaded)}{failed}"
    if (
        run.window != EVERY_STEP
        and len(table := analysis.table) >= thresholds.LEAST_STEPS
        and not (run.missing_ranks or _missing_steps(analysis))
    ):
        return f"No rank is at fault {words.spells([[table.first[0], table.last[-1]]])}."
    if run.was_signalled and not _missing_steps(analysis):
        return (
            "A signal from outside, such as a preemption or Ctrl-C, stopped the job "
            f"after {analysis.steps} steps. No rank is at fault."
        )
    if run.world_size > 1 and (unseen := _unmeasured(analysis)):
        return f"{_ended(loaded)}No hang, mismatch or failure shows, but a straggler can't be ruled out: {unseen}."
    if run.missing_ranks:
        return (
            f"{_ended(loaded)}No fault shows on {words.rank_list(run.ranks)}, but one on "
            f"{words.rank_list(run.missing_ranks)} can't be ruled out: there is no data from there."
        )
    if loaded.status:
        return f"{_ended(loaded)}No rank is at fault in the {analysis.steps} steps exported."
    if lacking := _missing_steps(analysis):
        return f"No rank is at fault in the steps that were seen. {lacking}"
    if without_exit(run):
        return f"No rank is at fault in the {analysis.steps} steps exported so far. {STILL_RUNNING}"
    measured = analysis.table.weights @ (analysis.table["own"] >= 0) >= thresholds.LEAST_STEPS
    if run.world_size > 1 and measured.sum() < 2:
        return "No hang, mismatch or failure. Too few steps were measured to look for a straggler."
    if analysis.layout.stages and not analysis.sound_replay:
        return "No hang, mismatch or failure, and no slow replica. The stages can't be compared without a sound replay."
    return HEALTHY


def _ended(loaded: Loaded) -> str:
    return f"The job ended with status {loaded.status}. " if loaded.status else ""


def _device_error(analysis: Analysis) -> str | None:
    for span in analysis.run.named.get(names.DEVICE_ERROR, ()):
        said = f": {words.first_line(span.error)}" if span.error else ""
        return f"The GPU of rank {span.attributes[names.RANK]} failed in the job's own work{said}."
    return None


def _missing_steps(analysis: Analysis) -> str | None:
    """A disk or a collector may be away for longer than our queues last."""
    found, lacking = coverage.of(analysis)
    if not lacking:
        return None
    count = words.count(sum(last - first + 1 for first, last in found.missing), "step")
    between = f"between steps {found.missing[0][0]} and {found.missing[-1][1]}"
    who = f"{words.sentence(words.rank_list(lacking))} lack{'s' * (len(lacking) == 1)}"
    hint = f" {wider}." if (wider := analysis.run.wider_window) else ""
    return f"{who} {count}, {between}, and those were not examined.{hint}"


def _idle(analysis: Analysis) -> Iterator[str]:
    standing = standing_stalls(analysis.run)
    if idle := {n: stall.span for n, stall in standing.items() if stall.reason == names.IDLE}:
        span = idle[min(idle)]
        where = at(stacks.place_of(str(span.attributes.get(names.STACK, ""))))
        why = "after its training loop" if analysis.steps else "as a server is between requests"
        doubt = " If more training was to follow, that is where it is stuck." * bool(analysis.steps)
        who = words.sentence(words.rank_list(idle))
        yield f"{who} had been idle for {words.seconds(span.seconds)}{where}, {why}.{doubt}"
    table = analysis.every_step
    if paused := np.nansum(table.weights * arrays.most(table["paused"])):
        yield f"The job was suspended or idle for {words.seconds(paused)}, which counts as paused."


def _unmeasured(analysis: Analysis) -> str | None:
    """Why many steps' waiting is unknown, if it is."""
    if library := analysis.run.unseen_communication:
        return f"the job uses {library}, in which waiting can't be told from work"
    for rank in analysis.run.ranks.values():
        reasons = {why: n for why, n in rank.unmeasured.items() if why != PROFILED}
        count = sum(reasons.values())
        if count > max(thresholds.UNMEASURED_SHARE * analysis.steps, thresholds.WARM_UP_STEPS):
            reason = max(reasons, key=reasons.__getitem__)
            return f"in {count:.0f} steps {_UNMEASURED.get(reason, 'waiting could not be told from work')}"
    return None


def notes(analysis: Analysis, loaded: Loaded) -> list[str]:
    run, lines = loaded.run, loaded.first_notes(8)
    if run.source != "telemetry":
        absent = [f"There is no file from {words.rank_list(run.missing_ranks)}."]
        return [*lines, *absent * bool(run.missing_ranks), _CANNOT_TELL[run.source]]
    if missing := run.missing_ranks:
        lines.append(f"There is no data from {words.rank_list(missing)}, of {run.world_size}.")
        if analysis.steps:
            lines.append("The budget counts waiting for a rank with no data as communication.")
    lines += filter(None, [_device_error(analysis), _missing_steps(analysis)])
    lines += [*_idle(analysis), *cores.lesser_waits(analysis)]
    lines += [*correctness.notes(analysis), *profiles.refusals(analysis)]
    if summarized := coverage.of(analysis)[0].summarized:
        lines.append(
            f"{summarized} earlier steps were judged from roll-ups, which blur a spell's ends."
        )
    if run.cut:
        lines.append(
            f"A limit on attributes' length cut {', '.join(sorted(run.cut))}. Raise it for the rest."
        )
    standing = standing_stalls(run)
    went_on = {n: r.stall for n, r in run.ranks.items() if r.stall and n not in standing}
    if resumed := {n: stall for n, stall in went_on.items() if stall.reason != names.IDLE}:
        named = ", ".join(sorted({stall.reason for stall in resumed.values() if stall.reason}))
        why = f" ({named})" if named else ""
        lines.append(f"{words.sentence(words.rank_list(resumed))} stalled{why} and then went on.")
    counted = any(rank.totals and rank.totals.items for rank in run.ranks.values())
    if analysis.steps and not counted:
        lines.append("For throughput with no DataLoader, call torch_otel.add_items() in each step.")
    if any(names.RUN_LOADER + "packed" in rank.summary for rank in run.ranks.values()):
        lines.append(
            "The batches look packed, and each packed row counts as one sample. "
            "Go by tokens, or call torch_otel.add_items(samples=...)."
        )
    if unseen := _unmeasured(analysis):
        lines.append(f"The budget may count waiting as compute: {unseen}.")
    if interrupted := [n for n, rank in run.ranks.items() if rank.interrupted]:
        lines.append(f"SIGINT (Ctrl-C) ended {words.rank_list(interrupted)}.")
    if killed := [n for n, rank in run.ranks.items() if rank.stop and not rank.exit]:
        lines.append(
            f"A signal ended {words.rank_list(killed)}, so the last seconds may be missing."
        )
    if silent := without_exit(run):
        lines.append(
            f"No exit is recorded for {words.rank_list(silent)}, so the last steps may be missing."
        )
    if (replay := analysis.replay) and not replay.is_sound:
        lines.append(
            f"The replay of a step is {replay.error:+.0%} off the real one, so it puts no price on any delay."
        )
    if stale := [n for n, r in run.ranks.items() if r.call_totals and not r.has_counted_every_call]:
        lines.append(f"The counts of calls on {words.rank_list(stale)} lack the last steps'.")
    if omitted := sum(rank.spans_omitted for rank in run.ranks.values() if not rank.call_totals):
        lines.append(f"{omitted} spans were left out, so the collectives' counts are too low.")
    if loaded.others:
        listed = ", ".join(loaded.others[:5]) + (", ..." if len(loaded.others) > 5 else "")
        lines.append(f"This source has other runs. Pick one with --run ID: {listed}")
    return lines
