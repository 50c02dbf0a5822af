"""Who this process is, and the ids that all ranks derive alike without talking."""

from __future__ import annotations

import hashlib
import itertools
import os
import socket
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch_otel.model import names

_instrumentations = itertools.count()
_SEAT = "_TORCH_OTEL_SEAT"


class Store(Protocol):
    """The part of c10d's rendezvous store that we use. Neither call waits for another rank."""

    def add(self, key: str, amount: int, /) -> int: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...


@dataclass
class Identity:
    attempt_id: str
    chosen_run_id: str | None = None
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    host: str = field(default_factory=socket.gethostname)
    agreed: bool = False
    """Whether the other ranks have the same attempt id."""

    @classmethod
    def from_environment(cls, run_id: str | None) -> Identity:
        # torchrun makes a random folder per agent and attempt. With an id made from it, the ranks
        # of one node belong to one run even if they never manage to join.
        error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
        attempt_folder = os.path.dirname(os.path.dirname(error_file))
        seed = attempt_folder if "attempt_" in attempt_folder else os.urandom(16).hex()
        return cls(
            _digest(seed, socket.gethostname(), next(_instrumentations))[:8].hex(),
            run_id,
            rank=_integer("RANK") or 0,
            world_size=_integer("WORLD_SIZE") or 1,
            local_rank=_integer("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"),
        )

    @property
    def run_id(self) -> str:
        return self.chosen_run_id or self.attempt_id

    def agree(self, store: Store) -> None:
        """Take the id that the first rank of this attempt proposed.

        A store can outlive a restart, and nodes count restarts differently. So a rank takes the
        first generation in which its own seat is still free.
        """
        for generation in itertools.count():
            prefix = f"torch_otel/{self.world_size}/{generation}"
            if store.add(f"{prefix}/seat/{self.rank}", 1) == 1:
                self.attempt_id = store.compare_set(f"{prefix}/id", "", self.attempt_id).decode()
                self.agreed = True
                return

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

    def ids(self, *key: object) -> tuple[int, int]:
        """The trace id and root span id that `key` has in this attempt."""
        digest = _digest(self.attempt_id, *key)
        return int.from_bytes(digest[:16], "big") or 1, int.from_bytes(digest[16:], "big") or 1


def take_seat(taken: bool) -> None:
    """Tell the processes that this one starts whether it is a rank in a world."""
    if taken:
        os.environ[_SEAT] = f"{os.getpid()} {_launch()}"
    elif os.environ.get(_SEAT, "").startswith(f"{os.getpid()} "):
        del os.environ[_SEAT]


def helps_a_rank() -> bool:
    """A rank's helper, such as one that saves checkpoints, inherits `RANK` and is no rank."""
    pid, _, launch = os.environ.get(_SEAT, "").partition(" ")
    return pid not in ("", str(os.getpid())) and launch == _launch()


def _launch() -> str:
    variables = ("RANK", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE")
    return _digest(*map(os.environ.get, variables))[:4].hex()


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=24).digest()


def _integer(*variables: str) -> int | None:
    values = (os.environ.get(variable, "").strip() for variable in variables)
    return next((int(value) for value in values if value.isdecimal()), None)
