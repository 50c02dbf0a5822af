"""What the replay needs of traced steps. It is kept for as many as a bound on memory allows."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch_otel.model.outline import Request
from torch_otel.report.collected.timelines import widened

_FIRST_STEPS, _LAST_STEPS = 20, 20
_MOST_SPANS = 1_200_000
_CHARACTERS_A_SPAN = 100


@dataclass(slots=True)
class TracedStep:
    """One rank's step. Times are nanoseconds on its own clock."""

    start: int = 0
    end: int = 0
    packed: str | None = None
    """Its outline, which makes the spans below needless."""
    whole: bool = False
    """Whether its lane has been seen, and left no span out."""
    phases: list[tuple[str, int, int]] = field(default_factory=list)
    calls: list[tuple[Request, int, int, int | None]] = field(default_factory=list)

    @property
    def weight(self) -> int:
        return len(self.phases) + len(self.calls) + len(self.packed or "") // _CHARACTERS_A_SPAN


class TracedSteps(dict[int, dict[int, TracedStep]]):
    """By the step number that its rank gave it, and by rank. The run's middle goes first."""

    def __init__(self, *, every_step: bool) -> None:
        self._most_steps = _MOST_SPANS if every_step else _FIRST_STEPS + _LAST_STEPS
        self._left_out, self._has_step_0 = range(0), True
        self._weight = 0

    def slot(self, step: int, rank: int, characters: int = _CHARACTERS_A_SPAN) -> TracedStep | None:
        """Where to put something of this size, or None if the step isn't kept."""
        if step not in self and (step in self._left_out or not (step or self._has_step_0)):
            return None
        ranks = self.get(step)
        if ranks is None:
            ranks = self[step] = {}
        self._weight += characters // _CHARACTERS_A_SPAN
        if len(self) > self._most_steps or (self._weight > _MOST_SPANS and len(self) > 1):
            self._leave_one_out()
            if step not in self:
                return None
        return ranks.get(rank) or ranks.setdefault(rank, TracedStep())

    def _leave_one_out(self) -> None:
        numbers = sorted(self)
        middle = numbers[min(_FIRST_STEPS, (len(numbers) - 1) // 2)]
        if step := numbers[0] and middle:
            self._left_out = widened(self._left_out, step)
        self._has_step_0 = False
        self._weight -= sum(each.weight for each in self.pop(step).values())
