"""What the tape's entries mean.

An entry is four values in a row: `site, time, since, detail`. A site describes, once, something that
a loop does again and again, such as "this thread all-reduces 4 kB on that group". Work that takes time
is two entries, so that a stall can show what is under way: `since` is 0 as it begins, and the time of
that beginning as it ends.

| `site` | `time` | `since` | `detail` |
|---|---|---|---|
| `CallSite`, `WorkSite` | Now | 0, or when it began | A call's sequence number. A wait's calls |
| `SpentSite`, `FetchSite` | Its end | Its start | Of a fetch: batches so far, and any earlier start of its step |
| `PositionSite` | The step's start, or 0 | 0 | The step's number |
| `STEP` | Its end | Its start | A `StepEnded` |
| `NEWS`, `RECORD` | 0 | 0 | Any other record |
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from torch_otel.model.records import Attributes, Failure, Group, Place, Record, Request, Thread

Entries = list[Any]
WIDTH = 4
STEP, NEWS, RECORD = "step", "news", "record"

Parent = tuple[int, int]
"""The trace and span id of the user's span that was active. Work outside steps goes under it."""
Kind = Literal[
    "phase",
    "operation",
    "wait",
    "evaluation",
    "rollout",
    "loss",
    "first_batch",
    "replay",
    "unmeasured",
]


class Site(Struct, frozen=True, gc=False, eq=False):
    """Compared by identity, which is what makes two steps quick to compare."""

    thread: Thread


class CallSite(Site, frozen=True):
    """A collective or a transfer."""

    request: Request
    group: Group
    blocking: bool = False
    """The thread, or on a device its compute stream, does nothing else until it completes."""
    parent: Parent | None = None
    timing: str = "completion"
    """What its end is: that, its `launch`, or a mark on the `device`."""
    place: Place | None = None
    """The user's line, for a call on a device outside the phases. The host blocks only later."""


class WorkSite(Site, frozen=True):
    """A phase, an operation with a span of its own, a wait or a graph's replay.

    A phase that ends as it began is taken back.
    """

    kind: Kind
    name: str
    attributes: tuple[tuple[str, Any], ...] = ()
    parent: Parent | None = None


class SpentSite(Site, frozen=True):
    """Work that was only recognized once it was over. `unmeasured` hides a wait, and names why."""

    kind: Kind
    name: str


class FetchSite(Site, frozen=True):
    """The training thread waited for a batch. One that is `for_training` begins the next step."""

    for_training: bool
    epoch: int | None
    """None until a step has taken a batch from the same pass over the loader."""
    at_end: bool


class PositionSite(Site, frozen=True):
    """Where the training thread stands. It holds until the next one, or a step's end."""

    driver: Thread | None
    global_offset: int | None


# A hook holds one of these two between the beginning and the end.


class Issued(Struct, gc=False, eq=False):
    """A call."""

    site: CallSite
    time: float
    sequence: int
    completed_at: float = 0.0


class Began(Struct, frozen=True, gc=False, eq=False):
    """Any other work."""

    site: WorkSite
    time: float
    calls: Sequence[Issued] = ()
    """Those that a wait is for, as far as is known, or that a replay holds."""


# Ends that have more to say than a time


class Ended(Record, frozen=True):
    """A call failed, or didn't end as its site says. The first end counts."""

    issued: Issued
    time: float
    timing: str = "completion"
    failure: Failure | None = None


class Unwatched(Record, frozen=True):
    """The call has no future, so only the job's own wait will show its end."""

    issued: Issued


class Renumbered(Record, frozen=True):
    """A receive from any source has found its peer, or the backend rejected a call."""

    issued: Issued
    sequence: int
    peer: int | None


class Finished(Record, frozen=True):
    """An operation ended, or other work failed."""

    began: Began
    time: float
    failure: Failure | None = None
    attributes: Attributes | None = None
    events: Sequence[tuple[str, Attributes]] = ()
    omitted_events_attribute: str | None = None
    """The attribute that counts the events left out, the last ones first."""


class Overflowed(Record, frozen=True):
    """Entries are missing here, since our thread didn't come for them."""
