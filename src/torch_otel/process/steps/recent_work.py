"""What a rank did just before it stalled or ended, so that the report can tell how ranks parted."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch_otel.capture.black_box import Entry
from torch_otel.model import names
from torch_otel.model.records import Place
from torch_otel.process.steps.activities import INTERRUPTION_OF
from torch_otel.process.text import scrubbing

_MOST_KEPT = 8
_MOST_MODEL_CALLS = 8192
_MODEL_CALLS = {
    ("ddp", "all_reduce"),
    ("fsdp", "all_gather"),
    ("fsdp", "reduce_scatter"),
    ("deepspeed", "all_gather"),
}


class _Counts(NamedTuple):
    batches: int
    forward: int
    backward: int

    @property
    def unused(self) -> int:
        return max(self.batches, self.forward) - self.backward


class Trail:
    """It follows the driving thread, and knows its usual step: the last that came twice in a row.

    Only our thread uses it.
    """

    def __init__(self, *, knows_groups: bool = True) -> None:
        self._phase: str | None = None
        self._interruption: str | None = None
        self.left_at: Place | None = None
        self._step = 0
        self._counts = dict.fromkeys(_Counts._fields, 0)
        self._calls: list[tuple[str, Any]] = []
        self._usual = _Counts(0, 0, 0), self._calls.copy()
        self._last: object = None
        self._known_since, self._knows_groups = 0, knows_groups
        self._out_of_data = self._stopping = False
        self._odd: deque[dict[str, Any]] = deque(maxlen=_MOST_KEPT)
        self._passes: dict[int, tuple[int, bool]] = {}
        self._aside: dict[str, Any] | None = None
        self._groups: deque[tuple[str, Place | None]] = deque(maxlen=2 * _MOST_KEPT)
        self._group_count = 0

    def fetched(self, epoch: int, given: int, at_end: bool) -> None:
        self.note_pass(epoch, given, at_end)
        self._counts["batches"] += not at_end

    def note_pass(self, epoch: int, given: int, at_end: bool) -> None:
        self._passes[epoch] = given, at_end
        if len(self._passes) > _MOST_KEPT:
            del self._passes[next(iter(self._passes))]
        self._out_of_data = at_end

    def began(self, kind: str, name: str) -> None:
        if kind == "phase":
            self._phase, self._interruption, self._stopping = name, None, False
            if name in self._counts:
                self._counts[name] += 1
        elif kind == "operation" and name != names.COMPILE and name in INTERRUPTION_OF:
            self._interruption = INTERRUPTION_OF[name]

    def finished(self, kind: str, name: str) -> None:
        if kind == "phase":
            self._phase = None
        elif kind == "operation" and INTERRUPTION_OF.get(name) == self._interruption:
            self._interruption = None

    def saw_sign(self, of: str) -> None:
        if of == "stopping":
            self._stopping = True
        else:
            self._interruption = of

    def issued(self, operation: str, origin: str, detail: tuple[str, Any] | None) -> None:
        if self._interruption:
            if operation != "barrier":  # which ranks that only wait for this one call too
                self._aside = {"activity": self._interruption, "step": self._step}
        elif (origin, operation) in _MODEL_CALLS and len(self._calls) < _MOST_MODEL_CALLS:
            self._calls.append((operation, detail))

    def began_group(self, attributes: Mapping[str, Any]) -> None:
        if names.GROUP_RANKS in attributes and names.GROUP_IS_LOCAL not in attributes:
            self._groups.append((attributes[names.GROUP_RANKS][:200], Place.of(attributes)))
            self._group_count += 1

    def step_ended(self, number: int, *, extends: bool, joined: bool) -> None:
        step = _Counts(**self._counts), self._calls
        if joined:  # under `join()`, running out of data is no fault
            self._passes.clear()
        elif not extends:
            if step == self._last:
                self._usual, self._known_since = step, self._known_since or number
            elif odd := self._oddity(*step, ended=True):
                if len(self._odd) == _MOST_KEPT:
                    self._known_since = self._odd[0]["step"] + 1
                self._odd.append(odd)
            self._last = step
        self._step, self._counts, self._calls = number + 1, dict.fromkeys(self._counts, 0), []

    def forget_usual_step(self) -> None:
        """Entries are missing, so the step under way would look odd."""
        self._known_since, self._last = 0, None
        self._odd.clear()

    @property
    def last_step(self) -> object:
        """What it compares steps by."""
        return self._last

    def skips(self, step: object, number: int) -> bool:
        """If that is the usual step once more, there is no need to go through it."""
        if not self._known_since or self._interruption or self._stopping:
            return False
        if is_usual := step == self._last == self._usual:
            self._step = number + 1
        return is_usual

    @classmethod
    def from_black_box(cls, entries: list[Entry]) -> Trail:
        """For a rank that died. It lacks the groups, and reaches back only as far as the entries."""
        trail = cls(knows_groups=False)
        for (what, *words), first, second in entries:
            if what == "call" and len(words) > 5 and words[5]:
                trail.issued(words[0], words[4], (words[6], words[7]) if len(words) > 7 else None)
            elif what == "fetched":
                trail.fetched(first, second, bool(words[0]))
            elif what in ("began", "finished"):
                getattr(trail, what)(*words[:2])
            elif what == "step":
                trail.step_ended(first, extends=bool(words[0]), joined=bool(words[1]))
            elif what == "sign":
                trail.saw_sign(words[0])
        return trail

    def as_text(
        self, *, in_step: bool = False, launched: int | None = None, loops: list[str] | None = None
    ) -> str:
        """docs/reference/telemetry.md says what each key holds."""
        odd = self._oddity(_Counts(**self._counts), self._calls, ended=False)
        fields = {
            "step": self._step,
            "in_step": in_step or any(self._counts.values()),
            "phase": self._phase,
            "backward_passes": [self._counts["backward"], self._usual[0].backward],
            "passes": [[epoch, *each] for epoch, each in self._passes.items()],
            "out_of_data": self._out_of_data,
            "odd_steps": [*self._odd, *filter(None, [odd])],
            "odd_steps_since": self._known_since or None,
            "stopping": self._stopping or None,
            "aside": self._aside,
            "groups": [(members, at and scrubbing.place(at)) for members, at in self._groups]
            if self._knows_groups
            else None,
            "group_count": self._group_count,
            "launched": launched,
            "loops": loops,
            "left_at": self.left_at and scrubbing.place(self.left_at),
        }
        return json.dumps({key: value for key, value in fields.items() if value is not None})

    def _oddity(
        self, counts: _Counts, calls: list[tuple[str, Any]], *, ended: bool
    ) -> dict[str, Any] | None:
        """How a step departs from the usual one. One that is under way may only be unfinished."""
        if not self._known_since:
            return None
        usual, usual_calls = self._usual
        beyond = any(own > most for own, most in zip(counts, usual, strict=True))
        dropped_last = self._out_of_data and counts.forward > counts.backward and not self._phase
        if counts.unused > usual.unused and (ended or dropped_last):
            return {
                "step": self._step,
                "skipped": "backward",
                "forward": counts.forward > counts.backward,
            }
        is_split_apart = counts.batches == usual.batches > 0 and len(calls) != len(usual_calls)
        if is_split_apart and (
            counts.forward > usual.forward
            or (ended and counts.backward == counts.forward != usual.forward)
        ):
            return {"step": self._step, "passes": counts.forward, "usual": usual.forward}
        if beyond:
            finished = counts.backward >= usual.backward and counts.unused <= usual.unused + 1
            skipped = "optimizer" if finished else "backward"
            return {
                "step": self._step,
                "skipped": skipped,
                "forward": counts.forward > usual.forward,
            }
        if ended and counts[1:] != usual[1:]:  # such as a short last step of accumulation
            return None
        if calls == usual_calls:
            return None
        for index in range(max(len(calls), len(usual_calls) * ended)):
            expected, got = (_name(each[index : index + 1]) for each in (usual_calls, calls))
            if expected != got:
                return {"step": self._step, "expected": expected, "got": got}
        return None


def _name(call: list[tuple[str, Any]]) -> str | None:
    for operation, detail in call:
        if detail and detail[0] == names.DDP_BUCKET:
            return f"{operation} of bucket {detail[1]}"
        return f"{operation} of {detail[1]}" if detail else operation
    return None
