"""What a process group is for. Other instrumentors say so here, and the c10d one listens."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

MESH, DESCRIPTION = _NAMES = "mesh", "group_desc"
"""The sources of a role that is only read from a name: a dimension's, or the group's own."""

_SPELLINGS = {
    "data": "dp|ddp|data|batch|(dp|data)?(replicate|replica|replicas|replicated)",
    "sharded_data": "e?fsdp|zero|(dp|data)?(shard|sharded|sharding)|shardeddata",
    "tensor": "e?tp|tensor|tensormodel",
    "pipeline": "pp|pipe|pipeline|pipelinemodel|stage|stages",
    "expert": "ep|expert|experts|expertmodel",
    "context": "cp|context",
}
_DATA_ROLES = {"data", "sharded_data"}
_FLATTENED_DATA = f"({_SPELLINGS['data']}|{_SPELLINGS['sharded_data']})+"
_LONGEST_NAME = 40


class Listener:
    """Set while the c10d instrumentor runs. It is called on whichever thread declares a role."""

    hear: Callable[[Any, str, str], None] | None = None


def declare(process_group: Any, role: str, source: str) -> None:
    """`source` uses the group in this role. Repeating it is cheap, and None is no group."""
    if process_group is not None and (hear := Listener.hear):
        hear(process_group, role, source)


def of_dimension(name: str) -> str | None:
    """A flattened dimension, such as `dp_cp`, has a role only if all its parts split the data."""
    word = re.sub(r"[\W_]|parallel(ism)?|group", "", name.lower())
    if len(word) > _LONGEST_NAME:
        return None
    for role, pattern in _SPELLINGS.items():
        if re.fullmatch(pattern, word):
            return role
    return "data" if re.fullmatch(_FLATTENED_DATA, word) else None


def settle(claims: Mapping[tuple[str, str], object]) -> tuple[str | None, str | None]:
    """The role and its source, from the pairs of them that were declared, oldest first.

    Use outranks a name. Where equals disagree, either role would mislead, so there is none.
    """
    strongest = [claim for claim in claims if claim[1] not in _NAMES] or list(claims)
    if {role for role, _ in strongest} == _DATA_ROLES:
        strongest = [claim for claim in strongest if claim[0] == "sharded_data"]
    return strongest[0] if len({role for role, _ in strongest}) == 1 else (None, None)
