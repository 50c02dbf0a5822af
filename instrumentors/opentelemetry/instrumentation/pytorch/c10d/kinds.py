"""The families of collectives and transfers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Kind:
    """What a family of operators has in common."""

    name: str
    side: str | None
    """The tensors that give the size: `inputs`, `outputs`, or the `larger` of the two."""
    per_rank: bool = False
    """They are one rank's share: only the root has the whole."""
    has_peer: bool = False


KINDS = {
    "allreduce": Kind("all_reduce", "inputs"),
    "allgather": Kind("all_gather", "outputs"),
    "reduce_scatter": Kind("reduce_scatter", "inputs"),
    "alltoall": Kind("all_to_all", "larger"),
    "broadcast": Kind("broadcast", "inputs", has_peer=True),
    "reduce": Kind("reduce", "inputs", has_peer=True),
    "gather": Kind("gather", "inputs", per_rank=True, has_peer=True),
    "scatter": Kind("scatter", "outputs", per_rank=True, has_peer=True),
    "barrier": Kind("barrier", None),
    "monitored_barrier": Kind("barrier", None),
    "send": Kind("send", "inputs", has_peer=True),
    "recv": Kind("recv", "outputs", has_peer=True),
}


def kind_of(name: str) -> Kind | None:
    """Of an operator, a hook or a method. Their variants, such as `_allgather_base_`, vary by version."""
    name = (
        name.lower().strip("_").replace("all_gather", "allgather").replace("all_to_all", "alltoall")
    )
    return next((kind for stem, kind in KINDS.items() if f"{name}_".startswith(f"{stem}_")), None)
