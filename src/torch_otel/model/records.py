"""The records that go on the tape whole, because they are rare. None holds a tensor or a frame.

What happens in every step is written as numbers instead: see sites.py. Times are seconds on the
host's clock.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from torch_otel.model import messages, names
from torch_otel.model.limits import WRAPPERS_MARK
from torch_otel.model.names import Metric

_MOST_CAUSES = 4

Attributes = dict[str, Any]


class Record(Struct, frozen=True, gc=False):
    """Records are hidden from the garbage collector, so none may be part of a cycle.

    Each lives for a second or two. It would count that as long-lived, and answer the thousands in
    a step with full collections, each of which stops the job for a tenth of a second or more.
    """


class News(Record, frozen=True):
    """It says nothing of any one step, so its place among the tape's other entries doesn't matter."""


class Failure(NamedTuple):
    """An exception as plain data. The exception itself would keep frames, and so tensors, alive.

    Its message is as the job wrote it, and is scrubbed on its way out.
    """

    type: str
    message: str
    stack: Sequence[Place] = ()
    cause: Failure | None = None

    @classmethod
    def of(cls, error: BaseException, *, fatal: bool = False, depth: int = 0) -> Failure:
        """Only an exception that is `fatal`, which Python prints anyway, runs any code of its own."""
        kind, cause = type(error), messages.stored(error, "__cause__")
        prefix = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
        if cause is None and not messages.stored(error, "__suppress_context__"):
            cause = messages.stored(error, "__context__")
        stack = Place.all_of(traceback.walk_tb(messages.stored(error, "__traceback__")))
        earlier = None
        if cause is not None and depth < _MOST_CAUSES:
            earlier = cls.of(cause, fatal=fatal, depth=depth + 1)
        message = messages.of(error, may_run_its_code=fatal)
        return cls(prefix + kind.__qualname__, message, stack, earlier)


@dataclass(frozen=True, eq=False)
class Thread:
    """One of the job's threads. Compare with `is`: the system reuses a dead thread's id."""

    id: int
    name: str
    is_main: bool = False
    native_id: int | None = None


@dataclass(frozen=True, eq=False)
class Group:
    """A process group, as this rank knows it."""

    name: str
    """The same on all members, and never reused in an attempt."""
    label: str
    """What metrics call it."""
    ranks: Sequence[int]
    backend: str
    mesh_dimension: str | None = None
    device_timeout: float | None = None
    """On a device backend: the seconds after which its watchdog aborts a rank that waits."""
    backlog: Callable[[], int | None] | None = None
    """On a device backend: how many collectives are enqueued and not complete, if it says."""
    role: str | None = None
    """One of `names.ROLES`."""
    role_source: str | None = None
    """The library that uses it so, or `mesh` for a dimension's name."""


@dataclass(frozen=True, eq=False)
class Epoch:
    """One pass over the training data."""

    number: int
    start: float
    mode: str = "train"


class Memory(NamedTuple):
    """Bytes by kind."""

    usage: dict[str, int]
    limit: dict[str, int]


class Place(NamedTuple):
    """A line of code."""

    file: str
    line: int
    function: str

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> Place | None:
        keys = names.CODE_FILE, names.CODE_LINE, names.CODE_FUNCTION
        return cls(*(attributes[key] for key in keys)) if names.CODE_FILE in attributes else None

    @classmethod
    def all_of(cls, frames: Iterable[tuple[FrameType, int | None]]) -> list[Place]:
        """Without our wrappers. Unlike `traceback.extract_stack`, it touches no file."""
        return [
            cls(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
            for frame, line in frames
            if WRAPPERS_MARK not in frame.f_code.co_filename
        ]


# Communication


class Request(Struct, frozen=True, gc=False):
    """What a collective or a transfer asks for. A graph's replay asks for the same again."""

    name: str
    size: int
    dtype: object = None
    peer: int | None = None
    """The other end of a transfer, or the root, as a global rank."""
    origin: str = "other"
    detail: tuple[str, Any] | None = None
    """One more attribute, such as DDP's bucket."""
    sparse: bool = False
    on_device: bool = False
    """It runs on a stream, and the host goes on without it."""


class RoleChanged(Record, frozen=True):
    """The group as it is now known, whether or not the rank has used it."""

    group: Group


class GroupGone(Record, frozen=True):
    """The job has dropped the group."""

    name: str


# Steps


class Sign(Record, frozen=True):
    """The training thread has begun to evaluate, or a trainer to stop. It lasts until the next phase."""

    of: Literal["evaluation", "stopping"]


class LoaderWorkers(News, frozen=True):
    """A loader has started these processes."""

    pids: Sequence[int]
    trains: bool = False
    """Said again with this, once a step has trained on their batches."""


class Prefetched(News, frozen=True):
    """Another thread took this long to make a batch."""

    thread_id: int
    seconds: float


class SegmentBegan(Record, frozen=True):
    """From this step on, another model is trained."""

    number: int


class Alive(Record, frozen=True):
    """A sign of life that leaves no other record."""

    time: float
    thread: Thread


class StepEnded(Record, frozen=True):
    """A step is over, unless a later record extends it."""

    number: int
    start: float
    end: float
    thread: Thread
    key: object = None
    """What an `Amendment` knows it by."""
    extends: bool = False
    """It is more of the last step, such as a second optimizer's share."""
    provisional: bool = False
    """It may yet prove to have been a warm-up, or a side thread's, and be withdrawn."""
    mode: str = "train"
    joined: bool = False
    """An iteration that this rank, out of data under `join()`, only shadowed."""
    gap_is_work: bool = False
    """With no loader or declared bounds, the next step starts where this one ends."""
    on_device: bool = False
    """An event marks each of its bounds and waits, so its times are the device's."""
    global_offset: int | None = None
    epoch: Epoch | None = None
    inferred_samples: int = 0
    items: Mapping[str, float] | None = None
    attributes: Mapping[str, Any] | None = None
    failure: Failure | None = None
    inferred_tokens: int = 0
    trainer_flops: float = 0.0

    @property
    def inferred(self) -> dict[str, float]:
        """The items that we counted ourselves. Those that the user gives take their place."""
        counts = {"samples": self.inferred_samples, "tokens": self.inferred_tokens}
        return {unit: count for unit, count in counts.items() if count}


class Amendment(Record, frozen=True):
    """Items or attributes for a step, which may be under way or over."""

    key: object
    """None for the next step to end."""
    items: Mapping[str, float] | None = None
    attributes: Mapping[str, Any] | None = None
    ended: StepEnded | None = None
    """For items that came after their step's end."""


class Withdrawn(Record, frozen=True):
    """The provisional steps were not the job's, and numbers start from 0 again."""


class EpochEnded(Record, frozen=True):
    """No more steps will train on it."""

    epoch: Epoch
    time: float


# The device


class Reached(News, frozen=True):
    """When the device got to each of some marks. A mark is known by the host time that it was made."""

    marks: Sequence[tuple[float, float]]
    """On the compute stream, in order: the host's time and the device's."""
    side_marks: Sequence[tuple[float, float]]
    """The same on other streams."""
    offset: float
    """What to add to the device's times to place them on the host's clock."""


class Probed(News, frozen=True):
    """The device's answer when a stalled rank asks where its compute stream stands."""

    time: float
    next_mark: float | None
    """The first that it has not reached."""
    busy: bool


# The process


class Collected(News, frozen=True):
    """The garbage collector stopped every thread. As news, it leaves a step's shape as it is."""

    start: float
    end: float


class Measured(News, frozen=True):
    """A gauge's new value, or one more value for a histogram."""

    metric: Metric
    value: float
    labels: Mapping[str, Any]
    stale_at: float = float("inf")
    """When to stop exporting it, if no newer value has come."""


class Facts(News, frozen=True):
    """What the setup span says of the process, such as versions."""

    attributes: Mapping[str, Any]


class RunNotes(News, frozen=True):
    """What each traced step and the rank's exit say of the run so far."""

    attributes: Mapping[str, Any]


class Observed(News, frozen=True):
    """All that is now known of one of `names.OBSERVED`. A value may be a `Place`."""

    kind: str
    entries: Sequence[Mapping[str, Any]]


class LeftWorld(Record, frozen=True):
    """The default process group was destroyed."""

    time: float
    place: Place | None = None


SAID_ONCE = (Facts, GroupGone, LeftWorld, LoaderWorkers, Observed, RoleChanged, RunNotes)
"""No later record would make up for one of these, so a full tape keeps them."""
