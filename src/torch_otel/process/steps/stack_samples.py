"""Samples the training thread's stack, and adds up its time by activity and line."""

from __future__ import annotations

import heapq
import json
import random
from collections import defaultdict, deque
from typing import NamedTuple

from torch_otel.capture.guard import guarded
from torch_otel.capture.system import doing, loader_workers
from torch_otel.model import names
from torch_otel.model.clock import Clock
from torch_otel.model.records import Attributes, Place, StepEnded
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.steps.timeline import ClosedStep
from torch_otel.process.text import scrubbing

_EARLY_SPEED_UP, _EARLY_S, _MOST_EARLY_SAMPLES = 4, 10.0, 2000
"""Samples come quicker until they cover some seconds of training, so that a short job has enough."""
_MOST_WAITING = 8192
_MOST_COUNTED = 512
_MOST_LISTED = 12
"""Of places inside compute, and of those outside it."""
_LISTED_AGAIN_AT = 1.1
_DEVICE_BEHIND_S = 0.001
_place_of = guarded(doing.of_thread)


class Sample(NamedTuple):
    """It stands for the `seconds` since the one before."""

    time: float
    seconds: float
    thread_id: int
    place: Place
    outside: Place
    """The line that called the model."""
    detail: doing.Detail | None = None


class StackSamples:
    """Only our thread uses it."""

    def __init__(self, clock: Clock, rate: float) -> None:
        """`rate` is in samples a second, and 0 takes none."""
        self._now, self._rate = clock.now, rate
        self._random = random.Random()  # the global one belongs to the job
        self._taken, self._taken_at = 0, clock.now()
        self.due_at = self._taken_at if rate else float("inf")
        self._waiting: deque[Sample] = deque(maxlen=_MOST_WAITING)
        self._seconds: dict[tuple[str, Place], float] = defaultdict(float)
        self._details: dict[str, dict[Place, float]] = defaultdict(dict)
        """Seconds that overlap those, or are a worker's, or came before training."""
        self._workers: dict[int, dict[doing.Detail, float]] = {}
        self._covered = self._listed_at = 0.0

    def take(self, thread_id: int) -> None:
        now = self._now()
        early = self._covered < _EARLY_S and self._taken < _MOST_EARLY_SAMPLES
        # Uneven intervals can't fall in with the step's rhythm.
        interval = self._random.uniform(0.5, 1.5) / self._rate / (_EARLY_SPEED_UP if early else 1)
        if lines := _place_of(thread_id):
            self._waiting.append(Sample(now, now - self._taken_at, thread_id, *lines))
        self._taken, self._taken_at, self.due_at = self._taken + 1, now, now + interval

    def skip(self, seconds: float) -> None:
        """No line is to blame for a time in which the process didn't run."""
        self._taken_at += seconds

    def any_before(self, time: float) -> bool:
        return bool(self._waiting) and self._waiting[0].time <= time

    def during(self, step: ClosedStep | StepEnded, device: DeviceTimes) -> list[Sample]:
        """Those of a step and its gap. While the host is ahead of the device, its line holds nothing up."""
        found = []
        while self._waiting and self._waiting[0].time <= step.end:
            sample = self._waiting.popleft()
            if sample.thread_id == step.thread.id:
                self._covered += sample.seconds * bool(step.number)
                behind = device.place(sample.time) - sample.time if step.on_device else 0.0
                is_reading_back = sample.detail and sample.detail.name == doing.ON_DEVICE
                if behind < _DEVICE_BEHIND_S and not is_reading_back:
                    found.append(sample)
        return found

    def count(
        self, samples: list[Sample], activities: list[str], *, is_first: bool = False
    ) -> None:
        for sample, activity in zip(samples, activities, strict=True):
            detail, is_usual = sample.detail, sample.detail and sample.detail.name in doing.USUAL
            if is_first:
                if not is_usual and activity not in names.PAUSES:
                    self._add_detail(doing.Detail("startup", sample.place), sample.seconds)
            elif activity == "paused":
                self._covered -= sample.seconds
            elif activity in ("evaluation", "rollout"):  # what to change is the call of the model
                self._seconds[activity, sample.outside] += sample.seconds
            else:
                self._seconds[activity, sample.place] += sample.seconds
                if detail and not is_usual:
                    self._add_detail(detail, sample.seconds)
        if len(self._seconds) > _MOST_COUNTED:
            self._seconds = defaultdict(float, _costliest(self._seconds, _MOST_COUNTED // 2))

    def add_from_workers(self, workers: dict[int, loader_workers.Work]) -> None:
        for pid, work in workers.items():
            for detail, seconds in work.details.items():
                self._add_detail(
                    detail, max(seconds - self._workers.get(pid, {}).get(detail, 0), 0)
                )
        self._workers = {
            pid: work.details or self._workers.get(pid, {}) for pid, work in workers.items()
        }

    def _add_detail(self, detail: doing.Detail, seconds: float) -> None:
        known = self._details[detail.name]
        if detail.place in known or len(known) < _MOST_COUNTED:
            known[detail.place] = known.get(detail.place, 0.0) + seconds

    def close(self) -> None:
        self._listed_at = 0.0

    def attributes(self) -> Attributes:
        """The costliest places, whenever they have come to cover a good deal more time."""
        if self._covered <= self._listed_at * _LISTED_AGAIN_AT:
            return {}
        self._listed_at = self._covered
        inside = {key: s for key, s in self._seconds.items() if key[0] in names.COMPUTE}
        outside = {key: s for key, s in self._seconds.items() if key not in inside}
        chosen = [*_costliest(inside, _MOST_LISTED), *_costliest(outside, _MOST_LISTED)]
        for name, by_place in self._details.items():
            place, seconds = max(by_place.items(), key=lambda item: item[1])
            chosen.append(((name, place), seconds if name == "startup" else sum(by_place.values())))
        listed = [
            {
                "activity": activity,
                "share": round(seconds / self._covered, 4),
                **({"seconds": round(seconds, 3)} if activity in self._details else {}),
                **scrubbing.place(place),
            }
            for (activity, place), seconds in chosen
        ]
        return {names.RUN_PLACES: list(map(json.dumps, listed))} if listed else {}


def _costliest(
    seconds: dict[tuple[str, Place], float], count: int
) -> list[tuple[tuple[str, Place], float]]:
    return heapq.nlargest(count, seconds.items(), key=lambda item: item[1])
