"""Rare pieces of work that get a span of their own: a constructor, a plan, a checkpoint."""

from __future__ import annotations

from torch_otel.capture.recorder import Recorder, users_span
from torch_otel.capture.steps.machine import DECLARED, StepMachine
from torch_otel.capture.system import places
from torch_otel.model import names
from torch_otel.model.records import Attributes, Failure
from torch_otel.model.sites import Began, Finished, WorkSite


class Operation:
    """An operation under way. The thread that began it may add to it until it finishes."""

    def __init__(
        self, recorder: Recorder, steps: StepMachine, name: str, attributes: Attributes
    ) -> None:
        self.attributes: Attributes = {}
        """Added to those that it began with."""
        self.events: list[tuple[str, Attributes]] = []
        self.omitted_events_attribute: str | None = None
        """The attribute that counts the events left out, the last ones first."""
        self._recorder, self._steps = recorder, steps
        recorder.wake()
        parent = None if steps.state is DECLARED else users_span()
        self.start = steps.mark()
        site = WorkSite(steps.thread, "operation", name, tuple(attributes.items()), parent)
        self._began = Began(site, self.start)
        recorder.tape.write(site, self.start)

    def finish(self, error: BaseException | None) -> None:
        end, failure, notes = self._steps.mark(), None, {}
        if error is not None:
            failure, notes = Failure.of(error), self._recorder.explain(error)
        self._recorder.add(
            Finished(
                self._began,
                end,
                failure,
                {**self.attributes, **notes},
                tuple(self.events),
                self.omitted_events_attribute,
            )
        )
        if self._began.site.name != names.COMPILE:  # which may come in the middle of a forward pass
            self._steps.interlude(end)


def call_site() -> Attributes:
    """The line of the user's code that the calling thread is at."""
    place = places.of_caller()
    keys = names.CODE_FILE, names.CODE_LINE, names.CODE_FUNCTION
    return dict(zip(keys, place, strict=True)) if place else {}
