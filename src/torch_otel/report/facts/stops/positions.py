"""Where each rank of a stopped job stands, and what it did just before."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from torch_otel.model import names
from torch_otel.report.collected.run import Rank, Run, Stall, Waiting
from torch_otel.report.facts.places import Place
from torch_otel.report.facts.stops import blocked, stacks
from torch_otel.report.facts.stops.endings import standing_error


@dataclass(frozen=True)
class Standing:
    """One rank at its last stall, or else at its exit."""

    trail: dict[str, Any]
    """`pytorch.rank.trail`. Empty in older folders, and for a rank that died with no launcher."""
    call: Waiting | None
    """The one that it was held in, or that failed."""
    stack: str
    """Without our own frames."""
    place: Place | None
    finished: bool
    """It ended with no error, of its own accord."""

    @property
    def is_out_of_step(self) -> bool:
        """It isn't stuck in its own code: it waits for others, or thinks that it is done."""
        return self.finished or self.call is not None


Scene = dict[int, Standing]


def of(run: Run) -> Scene:
    stalls, waiting, _ = blocked.of(run, patience=0.0)
    return {
        number: _standing(rank, stalls[number], waiting.get(number))
        if number in stalls
        else _standing(rank, None, waiting.get(number) or _died_in(run, rank))
        for number, rank in sorted(run.ranks.items())
    }


def _died_in(run: Run, rank: Rank) -> Waiting | None:
    """The last call of a rank that was killed, if it had just issued one that its peers didn't."""
    if rank.exit or rank.launchers_word is None:
        return None
    calls = list(map(json.loads, rank.launchers_word.attributes.get(names.LAST_CALLS) or ()))
    for call in calls:
        if len({entry[1] for entry in run.matched.get((call["group"], call["sequence"]), ())}) > 1:
            return Waiting(calls[-1]["operation"], calls[-1]["group"], calls[-1]["sequence"], None)
    return None


def _standing(rank: Rank, stall: Stall | None, call: Waiting | None) -> Standing:
    last_word = stall.span if stall else rank.exit or rank.launchers_word
    found = last_word.attributes if last_word else {}
    trail = json.loads(found.get(names.TRAIL, "{}"))
    stack = str(found.get(names.STACK, "")) if stall else rank.exit.stack if rank.exit else ""
    if autograd := found.get(names.STALL_AUTOGRAD_STACK):
        stack += f"  Then on autograd's thread:\n{autograd}"
    if worker := found.get(names.STALL_WORKER_STACK):
        stack += f"  Then in the loader's worker:\n{worker}"
    stack = stacks.without_our_frames(stack)
    place = stacks.place_of(stack) or (Place.of(trail["left_at"]) if "left_at" in trail else None)
    for listed in map(json.loads, found.get(names.STALL_IN_FLIGHT) or ()):
        if call and "place" in listed and (listed["group"], listed["sequence"]) == call[1:3]:
            place = Place.of(listed["place"])  # a host blocks only at some later line
    failed = (
        stall
        or standing_error(rank)
        or rank.exit_code
        or rank.exit is None
        or rank.exit.error is not None
    )
    stopped_first = (
        rank.stop and rank.exit and rank.stop.at < rank.exit.start and "left_at" not in trail
    )
    return Standing(trail, call, stack, place, not (failed or stopped_first))
