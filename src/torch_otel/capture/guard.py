"""The one place where our faults are caught, so that they never reach the job."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

if TYPE_CHECKING:
    from torch_otel.capture.hook_time import HookTime

logger = logging.getLogger("torch_otel")

P = ParamSpec("P")
T = TypeVar("T")

FAULTS_IN_A_ROW = 5

errors: Counter[str] = Counter()
"""Faults by part: the `torch_otel.errors` metric."""
dropped: Counter[str] = Counter()
"""What a limit made us leave out, by kind: the `torch_otel.dropped` metric."""
is_the_jobs: Callable[[Exception], bool] | None = None
"""Takes the errors that we only happen to meet first, such as a failed kernel's."""
timer: HookTime | None = None
"""Set during the steps in which hooks are timed."""
_in_a_row: dict[str, int] = {}
_said: set[str] = set()


def part_name(function: Callable[..., object]) -> str:
    module = function.__module__.rpartition(".")[2]
    return f"{module}.{function.__qualname__.replace('.<locals>', '')}"


def guarded(function: Callable[P, T], name: str | None = None) -> Callable[P, T | None]:
    """Run our own code, never the user's. A fault gives None, and repeated ones switch it off."""
    part = name or part_name(function)

    @functools.wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
        if _in_a_row and _in_a_row.get(part, 0) >= FAULTS_IN_A_ROW:
            return None
        try:
            result: T = timer.run(function, args, kwargs) if timer else function(*args, **kwargs)
        except Exception as error:
            caught(part, error)
            return None
        if _in_a_row:
            _in_a_row.pop(part, None)
        return result

    return guard


def caught(part: str, error: Exception) -> None:
    if not (is_the_jobs and is_the_jobs(error)):
        report_fault(part)


def report_fault(part: str) -> None:
    """Count the exception being handled, and log it if it is this part's first."""
    errors[part] += 1
    _in_a_row[part] = _in_a_row.get(part, 0) + 1
    if errors[part] == 1:
        logger.warning(
            "torch-otel: fault in %s, which is switched off after %d in a row. The job goes on.",
            part,
            FAULTS_IN_A_ROW,
            exc_info=True,
        )


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        logger.warning("torch-otel: %s", message)


def reset() -> None:
    global timer
    timer = None
    errors.clear()
    dropped.clear()
    _in_a_row.clear()
