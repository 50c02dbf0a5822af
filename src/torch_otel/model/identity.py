"""Who this process is, and the ids that all ranks derive alike without talking."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_otel.model import names


class Identity(NamedTuple):
    """It is replaced, never changed, when a rank joins its world. So any thread may hold one."""

    attempt_id: str
    chosen_run_id: str | None = None
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    host: str = ""
    agreed: bool = False
    """Whether the other ranks have the same attempt id."""
    joining: bool = False
    """Whether the rank and run id may still change."""
    launch_id: str | None = None
    """The same in all the attempts that one elastic agent starts."""
    restart_count: int = 0
    launched: int | None = None
    """How many ranks the launcher says that it started."""
    job: Mapping[str, Any] | None = None
    """Span attributes that say what scheduled it."""
    workflow: Sequence[int] | None = None
    """The trace and span that started the job."""
    secret: str = ""
    """The ranks of an attempt share it, and it is never exported. It keys their inputs' digests."""

    @property
    def run_id(self) -> str:
        return self.chosen_run_id or self.attempt_id

    def attributes(self) -> dict[str, Any]:
        """What every span and metric point carries."""
        return {names.RUN_ID: self.run_id, names.RANK: self.rank}

    def span_attributes(self) -> dict[str, Any]:
        attempt = {names.ATTEMPT_ID: self.attempt_id} if self.chosen_run_id else {}
        return {**self.attributes(), **attempt}

    def placement(self) -> dict[str, Any]:
        local_rank = self.rank if self.local_rank is None else self.local_rank
        return {
            names.WORLD_SIZE: self.world_size,
            names.LOCAL_RANK: local_rank,
            names.HOST: self.host,
        }

    def launch(self) -> dict[str, Any]:
        known = {names.LAUNCH_ID: self.launch_id, names.RESTART_COUNT: self.restart_count}
        return {**(known if self.launch_id else {}), **(self.job or {})}

    def ids(self, *key: object) -> tuple[int, int]:
        """The trace id and root span id that `key` has in this attempt."""
        digest = digest_of(self.attempt_id, *key)
        return int.from_bytes(digest[:16], "big") or 1, int.from_bytes(digest[16:], "big") or 1


def digest_of(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=24).digest()
