"""Finds out who this process is: from its environment first, and then with the other ranks."""

from __future__ import annotations

import itertools
import os
import socket
from typing import Protocol

from torch_otel.lifecycle import scheduler
from torch_otel.model.identity import Identity, digest_of

_instrumentations = itertools.count()
_RANK_PROCESS = "_TORCH_OTEL_SEAT"


class Store(Protocol):
    """The part of c10d's rendezvous store that we use. Neither call waits for another rank."""

    def add(self, key: str, amount: int, /) -> int: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...


def from_environment(run_id: str | None) -> Identity:
    # torchrun makes a random folder per agent and attempt. With an id made from it, the ranks of
    # one node belong to one run even if they never manage to join.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    attempt_folder = os.path.dirname(os.path.dirname(error_file))
    seed = attempt_folder if "attempt_" in attempt_folder else os.urandom(16).hex()
    host, world_size = socket.gethostname(), _integer("WORLD_SIZE") or 1
    return Identity(
        digest_of(seed, host, next(_instrumentations))[:8].hex(),
        run_id,
        rank=_integer("RANK") or 0,
        world_size=world_size,
        local_rank=_integer("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"),
        host=host,
        joining=world_size > 1,
        launch_id=digest_of(os.path.dirname(seed), host)[:8].hex()
        if seed == attempt_folder
        else None,
        restart_count=_integer("TORCHELASTIC_RESTART_COUNT") or 0,
        launched=_integer("WORLD_SIZE"),
        job=scheduler.attributes(),
        workflow=scheduler.workflow(),
    )


def agree(identity: Identity, store: Store) -> Identity:
    """Take the attempt id that the first rank of this attempt proposed.

    Each rank writes a key for its rank number under a generation counter. If the key exists, the
    store outlived a restart, and the rank tries the next generation. The launcher's own count of
    restarts won't do, because it differs from node to node.
    """
    generation = 0
    while True:
        prefix = f"torch_otel/{identity.world_size}/{generation}"
        if store.add(f"{prefix}/seat/{identity.rank}", 1) == 1:
            proposal = f"{identity.attempt_id} {os.urandom(16).hex()}"
            attempt_id, secret = store.compare_set(f"{prefix}/id", "", proposal).decode().split()
            return identity._replace(attempt_id=attempt_id, secret=secret, agreed=True)
        generation += 1


def tell_children(is_rank: bool) -> None:
    """Tell the processes that this one starts whether it is a rank in a world."""
    if is_rank:
        os.environ[_RANK_PROCESS] = f"{os.getpid()} {_launch()}"
    elif os.environ.get(_RANK_PROCESS, "").startswith(f"{os.getpid()} "):
        del os.environ[_RANK_PROCESS]


def helps_a_rank() -> bool:
    """A rank's helper, such as one that saves checkpoints, inherits `RANK` and is no rank."""
    pid, _, launch = os.environ.get(_RANK_PROCESS, "").partition(" ")
    return pid not in ("", str(os.getpid())) and launch == _launch()


def _launch() -> str:
    variables = ("RANK", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE")
    return digest_of(*map(os.environ.get, variables))[:4].hex()


def _integer(*variables: str) -> int | None:
    values = (os.environ.get(variable, "").strip() for variable in variables)
    return next((int(value) for value in values if value.isdecimal()), None)
