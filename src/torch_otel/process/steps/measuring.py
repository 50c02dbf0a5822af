"""Where a step's time went."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_otel.model import names
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.steps.intervals import overlap, union
from torch_otel.process.steps.timeline import ClosedStep
from torch_otel.process.work import Collective


@dataclass(slots=True)
class Figures:
    """One step's measurements, in seconds. On a device they are those of its compute stream."""

    start: float
    end: float
    duration: float
    """From start to end, less any evaluation in between."""
    gap: float | None
    phases: dict[str, float]
    """Each phase's whole length, with the waits inside it."""
    gc: float
    items: dict[str, float]
    on_device: bool
    anchor: tuple[str, int]
    """The group and sequence number of its last collective on its largest group."""
    spent: dict[str, float]
    """By activity, as far as could be seen. They add up to the time from the last step's end."""
    preparing: float
    """The part of `other` that is work on the batch, such as that between its arrival and its forward pass."""
    first_batch: float
    """The part of its wait for data that was for the first batch of a pass over a loader."""
    doing: list[str]
    """The activity at each of the instants that were asked about."""
    unmeasured: str | None = None
    """Why the rest are None: waiting could not be told from work."""
    communication: float | None = None
    exposed: float | None = None
    device_idle: float | None = None
    rollout_wait: float = 0.0
    """The part of its rollouts in which it waited for other ranks."""

    @property
    def parts(self) -> dict[str, float] | None:
        """`spent`, where it is sound enough to compare ranks on."""
        return None if self.unmeasured else self.spent

    @property
    def own(self) -> float | None:
        """The step and its gap, less waiting, checkpoints, evaluation and compilation."""
        if self.parts is None:
            return None
        return sum(s for activity, s in self.parts.items() if activity not in names.PAUSES)


def measure(
    step: ClosedStep,
    previous_end: float | None,
    device: DeviceTimes,
    instants: Sequence[float] = (),
) -> Figures:
    """`previous_end` and `instants` are host times. This uses up the step's ledger."""
    on_device = step.on_device and device.reached >= step.end
    ledger = step.ledger
    own_calls = ledger.add(step.work, step.thread)
    host_since = step.start if previous_end is None else min(previous_end, step.start)
    since, start, end = host_since, step.start, step.end
    doing = [ledger.activity_at(instant, start) for instant in instants]
    if on_device:
        since, start, end = map(device.place, (since, start, end))
        ledger.place(device.place)
        for call in own_calls:
            device.place_work(call)

    def in_step(activity: str) -> float:
        spans = ledger.activities.get(activity)
        return overlap(union(spans), start, end) if spans else 0.0

    phases = {name: overlap(spans, start, end) for name, spans in ledger.phases.items()}
    spent = ledger.divide(since, start, end)
    spent["other"] += (preparing := spent.pop("preparing"))
    figures = Figures(
        start,
        end,
        duration=end - start - in_step("evaluation"),
        gap=None if previous_end is None else start - since,
        phases={
            name: seconds
            for name, seconds in phases.items()
            if seconds > 0 or (on_device and ledger.phases[name][-1][1] >= start)
        },
        gc=in_step("gc"),
        items=step.all_items(),
        on_device=on_device,
        anchor=_anchor(own_calls),
        spent=spent,
        preparing=preparing,
        first_batch=in_step("first_batch"),
        doing=doing,
        unmeasured=ledger.unmeasured,
    )
    # Packed waits keep their lengths on the host, and not the marks that the device's come from.
    if ledger.compacted if on_device else ledger.has_device_calls:
        figures.unmeasured = figures.unmeasured or "no_device_timing"
    if figures.unmeasured:
        return figures

    waits = union(ledger.activities["waiting"])
    figures.rollout_wait = sum(
        overlap(waits, *each) for each in ledger.activities.get("rollout", ())
    )
    in_flight = ledger.in_flight
    if on_device:
        in_flight = in_flight + [call.bounds() for call in own_calls if call.device_seconds]
    figures.communication = figures.exposed = overlap(waits, start, end)
    if ledger.compacted:  # the two kinds were packed apart, and no longer line up
        figures.communication = max(overlap(union(in_flight), start, end), figures.exposed)
    elif in_flight:
        figures.communication = overlap(union(waits + in_flight), start, end)
    if on_device:
        idle = union(waits + device.starved(host_since, step.end))
        figures.device_idle = max(overlap(idle, since, end) - overlap(waits, since, end), 0.0)
    return figures


def _anchor(calls: list[Collective]) -> tuple[str, int]:
    best, size, too_small = None, 1, None
    for call in reversed(calls):
        if call.group is too_small:
            continue
        if len(call.group.ranks) <= size:
            too_small = call.group
        elif call.sequence and not call.is_transfer:
            best, size = call, len(call.group.ranks)
    return (best.group.name, best.sequence) if best else ("", 0)
