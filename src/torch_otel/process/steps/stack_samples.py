"""Samples the training thread's stack, and adds up its time by activity and line."""

from __future__ import annotations

import heapq
import json
import random
from collections import defaultdict, deque
from typing import NamedTuple

from torch_otel.capture.guard import guarded
from torch_otel.capture.system import places
from torch_otel.model import names
from torch_otel.model.clock import Clock
from torch_otel.model.records import Attributes, Place
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.steps.timeline import ClosedStep
from torch_otel.process.text import scrubbing

_EARLY_SPEED_UP, _EARLY_S, _MOST_EARLY_SAMPLES = 4, 10.0, 2000
"""Samples come quicker until they cover some seconds of training, so that a short job has enough."""
_MOST_WAITING = 8192
_MOST_COUNTED = 512
_MOST_LISTED = 16
_LISTED_AGAIN_AT = 1.1
_DEVICE_BEHIND_S = 0.001
_place_of = guarded(places.of_thread)


class Sample(NamedTuple):
    """It stands for the `seconds` since the one before."""

    time: float
    seconds: float
    thread_id: int
    place: Place
    outside: Place
    """The line that called the model."""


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

    def during(self, step: ClosedStep, device: DeviceTimes) -> list[Sample]:
        """Those of a step and its gap. While the host is ahead of the device, its line holds nothing up."""
        found = []
        while self._waiting and self._waiting[0].time <= step.end:
            sample = self._waiting.popleft()
            if step.number and sample.thread_id == step.thread.id:
                self._covered += sample.seconds
                behind = device.place(sample.time) - sample.time if step.on_device else 0.0
                if behind < _DEVICE_BEHIND_S:
                    found.append(sample)
        return found

    def count(self, samples: list[Sample], activities: list[str]) -> None:
        for sample, activity in zip(samples, activities, strict=True):
            if activity == "paused":
                self._covered -= sample.seconds
            elif activity in ("evaluation", "rollout"):  # what to change is the call of the model
                self._seconds[activity, sample.outside] += sample.seconds
            else:
                self._seconds[activity, sample.place] += sample.seconds
        if len(self._seconds) > _MOST_COUNTED:
            self._seconds = defaultdict(float, self._costliest(_MOST_COUNTED // 2))

    def close(self) -> None:
        self._listed_at = 0.0

    def attributes(self) -> Attributes:
        """The costliest places, whenever they have come to cover a good deal more time."""
        if self._covered <= self._listed_at * _LISTED_AGAIN_AT:
            return {}
        self._listed_at = self._covered
        listed = [
            {
                "activity": activity,
                "share": round(seconds / self._covered, 4),
                **scrubbing.place(place),
            }
            for (activity, place), seconds in self._costliest(_MOST_LISTED)
        ]
        return {names.RUN_PLACES: list(map(json.dumps, listed))} if listed else {}

    def _costliest(self, count: int) -> list[tuple[tuple[str, Place], float]]:
        return heapq.nlargest(count, self._seconds.items(), key=lambda item: item[1])
