"""Measures a rank's late steps, and puts them into words for `stragglers`."""

from __future__ import annotations

from collections import Counter
from statistics import fmean, median

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.finding import Finding, who
from torch_otel.report.facts import Analysis, places, throttling
from torch_otel.report.facts.layout import hosts
from torch_otel.report.facts.steps import lateness, step_time
from torch_otel.report.facts.steps.lateness import Lateness

_ADVICE = {
    "data": "Look at its data loader: its workers, its storage, and the size of its samples.",
    "forward": "Compare its inputs' sizes with other ranks', then its device's clocks and temperature.",
    "backward": "Compare its inputs' sizes with other ranks', then its device's clocks and its hooks.",
    "optimizer": "Compare its share of the parameters with other ranks', and look for offloading.",
    "graph": "Compare its inputs' sizes with other ranks', then its device's clocks and temperature.",
    "gc": "Collect on all ranks at the same step, or call gc.freeze() after set-up.",
    "other": "Look at what only this rank does between phases: logging, metrics, copies to the host.",
}


def is_late(step: Lateness) -> bool:
    return step.excess >= max(thresholds.LATE_S, thresholds.LATE_SHARE * step.period)


class Delay:
    """A rank's `late` steps, out of all that were `compared`. There must be at least one.

    Its figures are medians over the late steps, in seconds.
    """

    def __init__(
        self,
        analysis: Analysis,
        rank: int,
        late: list[Lateness],
        compared: list[Lateness],
        *,
        recurring: bool,
    ) -> None:
        self._analysis, self.rank, self._compared = analysis, rank, compared
        self._own = [analysis.rows[rank][each.step] for each in late]
        self._peers = [analysis.rows[each.peer][each.step] for each in late]
        self.late, self.recurring = late, recurring
        self.throughout = len(late) >= thresholds.THROUGHOUT_SHARE * len(compared)
        self.excess = median(each.excess for each in late)
        self.cost = self.excess * len(late)
        self.most_waited = median(map(step_time.most_waiting, self._peers))
        pairs = list(zip(self._own, self._peers, strict=True))
        self.explained, index = max(
            (median(row.own[index] - peer.own[index] for row, peer in pairs), index)
            for index in range(len(names.OWN_TIME))
        )
        self.cause = names.OWN_TIME[index]
        """Where it is furthest behind its peers. `explained` is by how much."""

    def resembles(self, worse: Delay) -> bool:
        shared = {each.step for each in self.late} & {each.step for each in worse.late}
        in_the_same_steps = len(shared) >= thresholds.ALIKE_SHARE * len(worse.late)
        return in_the_same_steps and self.excess >= thresholds.ALIKE_SHARE * worse.excess

    def finding(self, all_slow: set[int], alike: list[Delay]) -> Finding:
        """For this rank and those that are slow `alike`. Its own figures stand for them all."""
        run, late, compared = self._analysis.run, self.late, self._compared
        excesses = {each.rank: each.excess for each in (self, *alike)}
        ranks = sorted(excesses)
        share = self._gain(set(ranks))
        when, whole = "a step", "step time"
        if self.recurring:
            when = f"in {len(late)} of {len(compared)} steps"
        elif not self.throughout:
            whole = "those steps' time"
            ongoing = late[-1].step >= compared[-2].step
            when += f" from step {late[0].step} " + (
                "on" if ongoing else f"to step {late[-1].step}"
            )
        place, index = words.activity(self.cause), names.OWN_TIME.index(self.cause)
        own, peers = (
            words.seconds(median(row.own[index] for row in rows))
            for rows in (self._own, self._peers)
        )
        lines = {each.rank: line for each in (self, *alike) if (line := each.line(all_slow))}
        usual_line = next((line for line, _ in Counter(lines.values()).most_common(1)), None)
        subject, worst, advice = "is a straggler: it loses", "It", _ADVICE[self.cause]
        if alike:
            subject, worst = "are stragglers: each loses", f"Rank {self.rank}, the costliest,"
            advice = f"Start with rank {self.rank}. {advice}"
        if whole_hosts := hosts.wholly_within(run, ranks):
            advice = (
                f"Every rank of {words.host_list(whole_hosts)} is slow, so look at what a host's "
                "ranks share: its cores, memory, disks, cooling and other processes."
            )
        return Finding(
            "straggler",
            ranks,
            hosts.of(run, ranks),
            self.cause,
            f"{who(run, ranks)} {subject} {words.seconds_range(excesses.values())} {when}, "
            f"mainly in {place}{at(usual_line)}"
            + ("." if share is None else f", which costs {share:.0%} of {whole}."),
            advice,
            [
                f"{worst} spends {own} in {place}, where a typical peer spends {peers}.",
                f"It was late in {sum(map(is_late, late))} of the {len(compared)} steps compared.",
                self._waiting(),
                *self._throttling(),
                *self._about_price(share, all_slow, len(ranks)),
            ],
            self._typical_step(),
            details={
                "share": share,
                "seconds_per_step": self.excess,
                "steps": len(late),
                "first_step": late[0].step,
                **({"seconds_by_rank": {str(r): excesses[r] for r in ranks}} if alike else {}),
            },
            where={str(rank): lines[rank] for rank in sorted(lines)} or None,
        )

    def line(self, all_slow: set[int]) -> places.Place | None:
        peers = [rank for rank in self.late[0].members if rank not in all_slow]
        least = thresholds.PLACE_SHARE * self.cost / sum(each.period for each in self._compared)
        run, sample = self._analysis.run, peers[: thresholds.MOST_PEERS]
        return places.most_different(run, self.rank, sample, places.sampled_as(self.cause), least)

    def _gain(self, fixed: set[int]) -> float | None:
        """The share of the late steps that fixing these ranks would win, or of all if it is recurring."""
        analysis, late = self._analysis, self.late
        replay = analysis.replay_of(each.step for each in late)
        if replay and replay.is_sound:
            share = replay.gain_without(fixed)
        elif analysis.layout.stages:
            return None  # only a replay can tell what hides in a pipeline's bubble
        else:
            share = median(
                lateness.lead(analysis, self.rank, each, fixed) / each.period for each in late
            )
        return share * self._late_part

    @property
    def _late_part(self) -> float:
        late, compared = (
            sum(each.period for each in steps) for steps in (self.late, self._compared)
        )
        return late / compared if self.recurring else 1.0

    def _about_price(self, share: float | None, all_slow: set[int], merged: int) -> list[str]:
        lines, layout = [], self._analysis.layout
        if (stage := layout.stages.get(self.rank)) is not None:
            alone = len(layout.ranks_of(stage)) == 1
            peers = (
                "the stages with as many parameters"
                if alone
                else f"the other ranks of stage {stage}"
            )
            lines.append(f"Its peers are {peers}.")
        if share is None:
            return [
                *lines,
                "No sound replay covers those steps, so what it costs the job is unknown.",
            ]
        in_full = self.excess / median(each.period for each in self.late) * self._late_part
        if share < thresholds.HIDDEN_SHARE * in_full:
            lines.append("Other delays overlap most of this one, so fixing it alone wins little.")
            if len(all_slow) > merged and (together := self._gain(all_slow)):
                lines.append(
                    f"Fixing {words.rank_list(all_slow)} together would win {together:.0%}."
                )
        return lines

    def _waiting(self) -> str:
        """In an older folder, waiting between steps is known only by its upper bound."""
        measure, bound = step_time.waiting, ""
        if median(map(measure, self._peers)) < thresholds.WAITED_SHARE * self.excess:
            measure, bound = step_time.most_waiting, "up to "
        peers, own = median(map(measure, self._peers)), fmean(map(measure, self._own))
        return (
            f"Peers wait {bound}{words.seconds(peers)} in collectives in such a step, "
            f"and it waits {bound}{words.seconds(own)}."
        )

    def _throttling(self) -> list[str]:
        return [
            f"Its GPU was throttled ({each.reason.replace('_', ' ')}) in {each.share:.0%} of readings, "
            f"and a typical peer's in {each.usual:.0%}."
            for each in throttling.of(self._analysis.run, self.rank)
            if each.share >= thresholds.THROTTLED_SHARE
        ]

    def _typical_step(self) -> int:
        """The late step that is nearest the median, of those that the page can draw best."""
        drawn = {
            step: {bar.rank for bar in bars} for step, bars in self._analysis.timelines.items()
        }

        def unfitness(each: Lateness) -> tuple[bool, int, float]:
            undrawn = {self.rank, each.peer}.difference(drawn.get(each.step, ()))
            return each.step not in drawn, len(undrawn), abs(each.excess - self.excess)

        return min(self.late, key=unfitness).step
