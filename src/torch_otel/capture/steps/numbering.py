"""Decides whose iterations are the job's steps, so that every rank numbers them alike.

Ranks never talk about step numbers. They stay equal because a rank counts only what its peers do
too: the iterations of one thread, and once steps communicate, only the optimizers of such steps.
"""

from __future__ import annotations

import enum
import itertools
import math
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from msgspec import Struct, field

from torch_otel.capture.recorder import Recorder
from torch_otel.capture.steps.segments import Segments
from torch_otel.model.records import Epoch, StepEnded, Thread, Withdrawn

_MOST_PASSES_UNSTEPPED = 1024
_IDLE_S = 2.0
_CRITIC_STEPS = 6
"""A Wasserstein GAN's critic takes fewer than this before its generator first steps."""


class Counts(enum.Enum):
    """What an iteration amounts to."""

    NEW_STEP = enum.auto()
    MORE_OF_THE_LAST = enum.auto()
    NOTHING = enum.auto()


@dataclass(eq=False)
class Candidate:
    """A thread that may drive the steps. It lives exactly as long as that thread does."""

    thread: Thread
    declares: bool = False
    communicates: bool = False
    in_declared_step: bool = False
    has_yielded: bool = False
    idle_since: float = math.inf
    """Infinite during a phase, which may spend long compiling or waiting for a peer."""

    @property
    def precedence(self) -> tuple[bool, bool, bool]:
        return self.declares, self.communicates, self.thread.is_main


class Iteration(Struct, eq=False):
    """What one turn of a thread's loop has done so far."""

    optimizers: set[Hashable] = field(default_factory=set)
    passes: int = 0
    """Backward passes."""
    fetched: bool = False
    opens_pass: bool = False
    """Whether it took the first batch of a pass over a loader."""
    communicated: bool = False

    @property
    def outline(self) -> tuple[int, bool, bool]:
        return self.passes, self.fetched, self.communicated


class Numbering:
    """The one count of steps in a process. Each training thread's `StepMachine` asks it.

    A lock guards the choice of thread. Only the chosen thread changes the rest.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.number = 0
        """Of the step under way, or the next."""
        self.is_scheduled = recorder.settings.schedules(0)
        """Whether that step is due to be traced."""
        self.thread: Thread | None = None
        """The one that drives the steps."""
        self.last: StepEnded | None = None
        self.explicit = False
        """Whether the job has used `torch_otel.step()`, which ends detection."""
        self.global_offset: int | None = None
        self.epoch: Epoch | None = None
        """A framework's epoch, which outranks the loader's."""
        self.epoch_numbers = itertools.count()
        self._recorder, self._segments = recorder, Segments(recorder.add)
        self.choosing = threading.RLock()
        """Held from a claim to the count of its step, or another thread could take over in between."""
        self._driver: weakref.ref[Candidate] | None = None
        self._alive: dict[Hashable, Thread | None] = {}
        """The optimizers that exist, and the thread that last stepped each."""
        self._new: set[Hashable] = set()
        """The optimizers made since the last step. One of them replaces the old ones."""
        self._stepped: set[Hashable] = set()
        """The last step's optimizers. None stands for a framework's step that had none."""
        self._counted: set[Hashable] = set()
        """The optimizers of the driving thread's steps."""
        self._shared: dict[Hashable, bool] = {}
        """The optimizers of steps that communicated, and whether those had a backward pass."""
        self._extenders: set[Hashable] = set()
        """The optimizers that have just extended a step, after a backward pass of the job's."""
        self._openers: set[Hashable] = set()
        """Those that turned out to step now and then between that pass and its own optimizer."""
        self._usual: tuple[int, bool, bool] | None = None
        """The last step's outline, if it had the same optimizers as the one before."""

    def claim(self, candidate: Candidate, optimizers: set[Hashable] | None = None) -> bool:
        """Whether this thread drives the steps, now that it has done some training."""
        if self.thread is candidate.thread:
            return True
        with self.choosing:
            driver = self._driver() if self._driver else None
            drivers_model = self._shared.keys() or self._counted
            same_model = bool(optimizers and not drivers_model.isdisjoint(optimizers))
            if driver is not None and not (same_model or self._hands_over(driver, candidate)):
                if optimizers and self._was_only_a_trial(driver, candidate):
                    driver.has_yielded = True
                elif candidate.precedence <= driver.precedence:
                    return False
                self._start_over()
            self._driver, self.thread = weakref.ref(candidate), candidate.thread
            return True

    def count(self, iteration: Iteration) -> Counts:
        """For an iteration of the driving thread that ended with its optimizer."""
        optimizers = iteration.optimizers
        if self._repeats(iteration):
            return Counts.NEW_STEP
        if self._was_warm_up(iteration):
            self._start_over()
        # A framework's step may only have fetched the batch that this optimizer then trained on.
        own_batch = None in self._stepped and iteration.fetched and iteration.passes
        another = self._stepped and optimizers.isdisjoint(self._stepped | self._new)
        opens = iteration.passes and not self._openers.isdisjoint(optimizers)
        # A GAN's second optimizer joins in at once. One that comes later trains the next model.
        takes_over = iteration.passes and self.number > (
            1 if iteration.opens_pass else _CRITIC_STEPS
        )
        takes_over = takes_over and self._counted.isdisjoint(optimizers)
        if self.last and another and not (own_batch or opens or takes_over):
            return Counts.MORE_OF_THE_LAST
        if self._extenders and not iteration.passes and self._extenders.isdisjoint(optimizers):
            self._openers |= self._extenders
            return Counts.NEW_STEP
        return Counts.NOTHING if self.only_this_rank_does(iteration) else Counts.NEW_STEP

    def only_this_rank_does(self, iteration: Iteration) -> bool:
        """Steps communicate, and this iteration neither did nor trained their model.

        Local SGD goes without collectives for some steps, but with the same optimizer.
        """
        if iteration.communicated or not self._shared:
            return False
        trained = iteration.passes or iteration.fetched
        return not any(
            key in self._shared and (trained or not self._shared[key])
            for key in iteration.optimizers
        )

    def counted(self, step: StepEnded, iteration: Iteration) -> None:
        self.number, self.last = step.number + 1, step
        self.is_scheduled = self._recorder.settings.schedules(self.number)
        optimizers = iteration.optimizers
        if self._repeats(iteration) and not (step.joined or step.extends):
            return
        self._segments.stepped(step.number, optimizers)
        is_again = optimizers == self._stepped and not (step.joined or step.extends)
        self._usual = iteration.outline if is_again else None
        if step.joined:
            self._stepped = set()
        else:
            self._stepped = (self._stepped if step.extends else set()) | (optimizers or {None})
        self._counted |= optimizers
        with_peers = iteration.communicated or not self._shared
        self._extenders = optimizers if step.extends and iteration.passes and with_peers else set()
        if not step.extends:
            self._new.clear()
        if iteration.communicated:
            self._shared.update(dict.fromkeys(optimizers or [None], iteration.passes > 0))

    def is_provisional(self, candidate: Candidate) -> bool:
        """Whether another thread, or steps that communicate, could yet displace this one's steps."""
        if candidate.declares or self._recorder.steps_are_final:
            return False
        alone = self._recorder.identity.world_size == 1
        return not (candidate.thread.is_main and (alone or candidate.communicates))

    # Optimizers, which any thread may make or drop

    def optimizer_made(self, key: Hashable, parameters: frozenset[int]) -> None:
        self._alive[key], self._segments.models[key] = None, parameters
        self._recorder.has_optimizer = True
        self._new.add(key)

    def optimizer_stepped(self, key: Hashable, thread: Thread) -> None:
        self._alive[key] = thread

    def optimizer_gone(self, key: Hashable) -> None:
        """Its key is its address, which another may get."""
        self._alive.pop(key, None)
        self._segments.models.pop(key, None)
        self._shared.pop(key, None)
        self._stepped.discard(key)
        self._new.discard(key)
        self._openers.discard(key)
        if len(self._counted) > 1:  # the last one shows that the driver's training is over
            self._counted.discard(key)

    def expects_optimizer(self, thread: Thread, passes: int = 0) -> bool:
        """Whether this thread's backward passes accumulate until an optimizer steps."""
        if self.last and self.last.thread is thread and None not in self._stepped and self._stepped:
            return True
        alive = self._alive.copy()
        if any(by is thread or key in self._counted for key, by in alive.items()):
            return True
        if passes < _MOST_PASSES_UNSTEPPED:
            return None in alive.values()
        for key in [key for key, by in alive.items() if by is None]:  # it is never going to
            self._alive.pop(key, None)
        return False

    def _repeats(self, iteration: Iteration) -> bool:
        """It is like the last two steps, so it is a step too, and there is nothing to learn from it."""
        return (
            self._usual == iteration.outline
            and iteration.optimizers == self._stepped
            and not self._new
        )

    def _hands_over(self, driver: Candidate, candidate: Candidate) -> bool:
        """The driver's model is gone, or both belong to a pool that takes turns at declared steps."""
        if self._counted and self._counted.isdisjoint(self._alive):
            # One that outranks the driver starts over, just as if the model were still there.
            outranks = candidate.precedence > driver.precedence
            return candidate.declares >= driver.declares and not outranks
        return candidate.declares and not (driver.in_declared_step or driver.thread.is_main)

    def _was_only_a_trial(self, driver: Candidate, candidate: Candidate) -> bool:
        """The driver tried the model out and left the training to another. If it returns, it stays."""
        outranks = driver.precedence[:2] > candidate.precedence[:2]
        if outranks or driver.has_yielded or driver.in_declared_step or self.number > 1:
            return False
        had_no_optimizer = self.last is not None and not self._counted
        return had_no_optimizer or self._recorder.clock.now() - driver.idle_since > _IDLE_S

    def _was_warm_up(self, iteration: Iteration) -> bool:
        """Whether this is the first step to communicate, and those before it trained another model."""
        first = iteration.communicated and iteration.passes and not self._shared
        if not (first and self._counted and self._counted.isdisjoint(iteration.optimizers)):
            return False
        # After a single step, this may be the second optimizer of the same iteration.
        return self.number > 1 or not self._new.isdisjoint(iteration.optimizers)

    def _start_over(self) -> None:
        """Forget the steps so far, and take their numbers back unless they have been exported."""
        self._stepped, self._counted, self._shared, self._extenders = set(), set(), {}, set()
        self._usual = None
        if self.last and self.last.provisional and not self._recorder.steps_are_final:
            self.number, self.last, self.epoch_numbers = 0, None, itertools.count()
            self.is_scheduled = self._recorder.settings.schedules(0)
            self._recorder.add(Withdrawn())
