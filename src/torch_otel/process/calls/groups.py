"""The groups that a rank belongs to, and what each is for."""

from __future__ import annotations

import json
import math

from torch_otel.model import names
from torch_otel.model.records import Attributes, Group
from torch_otel.process.spans.attributes import members

MOST_GROUPS = 32


class Layout:
    """Only our thread uses it. It keeps a group that the job has dropped, for the rank's exit."""

    def __init__(self) -> None:
        self._groups: dict[str, Group] = {}
        self._texts: dict[str, str] = {}
        self._sharing: dict[str, tuple[str, int]] = {}
        """The role and lowest rank of each group whose members work on the same samples."""

    def note(self, group: Group) -> None:
        """The group was used, or its role has changed. Those with a role displace those without."""
        if group.name not in self._groups and len(self._groups) >= MOST_GROUPS:
            spare = next((name for name, each in self._groups.items() if not each.role), None)
            if spare is None or not group.role:
                return
            del self._groups[spare], self._texts[spare]
        self._groups[group.name], self._texts[group.name] = group, _text(group)
        self._sharing.pop(group.name, None)
        if group.role and group.role in names.SHARING_ROLES:
            self._sharing[group.name] = group.role, min(group.ranks)

    def counts_for_job(self, rank: int, stage: int | None) -> bool:
        """Of the ranks that work on the same samples, the lowest counts them, or a pipeline's first.

        `stage` is the first that this rank runs, where a schedule says so.
        """
        return not stage and all(
            lowest == rank
            for role, lowest in self._sharing.values()
            if role != "pipeline" or stage is None
        )

    @property
    def ranks_sharing_samples(self) -> int:
        """How many ranks work on each sample, this one included."""
        sizes = dict.fromkeys(names.SHARING_ROLES, 1)
        for name, (role, _) in self._sharing.items():
            sizes[role] = max(sizes[role], len(self._groups[name].ranks))
        return math.prod(sizes.values())

    def attributes(self) -> Attributes:
        return {names.RUN_GROUPS: list(self._texts.values())} if self._texts else {}


def _text(group: Group) -> str:
    known = {
        "role": group.role,
        "source": group.role_source,
        "mesh_dimension": group.mesh_dimension,
    }
    fields = {"group": group.name, "ranks": members(group)}
    fields.update({key: value for key, value in known.items() if value})
    return json.dumps(fields, separators=(",", ":"))
