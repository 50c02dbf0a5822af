"""The findings, the sentence that leads the report, and the notes that qualify it."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import failures, hangs, mismatches, stragglers, words
from torch_otel.report.finding import Finding
from torch_otel.report.run import Run
from torch_otel.report.sources import Loaded

HEALTHY = "No rank is at fault: no straggler, hang, mismatch or failure."


def diagnose(run: Run) -> list[Finding]:
    """One explanation of why the job stopped, since the rest follow from it. Then why it was slow."""
    failed, mismatched = failures.find(run), mismatches.find(run)
    raised = [finding for finding in failed if finding.cause == "exception"]
    stopped = raised + mismatched or failed or failures.vanished(run)
    stopped = stopped or hangs.find(run) or failures.last_resort(run)
    return stopped + stragglers.find(run)


def without_findings(loaded: Loaded) -> str:
    """An all-clear, but only as far as the data goes."""
    run = loaded.run
    if loaded.status:
        return f"The job ended with status {loaded.status}. No rank is at fault in the {run.steps} steps exported."
    if _without_exit(run):
        return f"No rank is at fault in the {run.steps} steps exported so far. The job is still running, or was killed."
    if run.world_size > 1 and len(run.ranks) < 2:
        return "No hang, mismatch or failure. There is no other rank's data to compare with."
    if run.world_size > 1 and sum(len(rank.rows) > 3 for rank in run.ranks.values()) < 2:
        return "No hang, mismatch or failure. Too few steps were measured to look for a straggler."
    return HEALTHY


def notes(loaded: Loaded) -> list[str]:
    run, lines = loaded.run, loaded.notes[:8]
    if len(loaded.notes) > len(lines):
        lines.append(f"{len(loaded.notes) - len(lines)} more files are cut short.")
    if missing := run.missing_ranks:
        lines.append(f"There is no data from {words.rank_list(missing)}, of {run.world_size}.")
    if resumed := {
        n: r.stall for n, r in run.ranks.items() if r.stall and not hangs.standing_stall(r)
    }:
        reasons = {stall.span.attributes.get(names.STALL_REASON) for stall in resumed.values()}
        named = ", ".join(sorted(str(reason) for reason in reasons if reason))
        why = f" ({named})" if named else ""
        lines.append(f"{words.sentence(words.rank_list(resumed))} stalled{why} and then went on.")
    if run.steps and not any(rank.items for rank in run.ranks.values()):
        lines.append("For throughput with no DataLoader, call torch_otel.add_items() in each step.")
    if interrupted := [n for n, rank in run.ranks.items() if rank.interrupted]:
        lines.append(f"SIGINT (Ctrl-C) ended {words.rank_list(interrupted)}.")
    if silent := _without_exit(run):
        lines.append(
            f"No exit is recorded for {words.rank_list(silent)}, so the last steps may be missing."
        )
    if loaded.others:
        listed = ", ".join(loaded.others[:5]) + (", ..." if len(loaded.others) > 5 else "")
        lines.append(f"This source has other runs. Pick one with --run ID: {listed}")
    return lines


def _without_exit(run: Run) -> list[int]:
    return [n for n, rank in run.ranks.items() if rank.exit is None and rank.exit_code is None]
