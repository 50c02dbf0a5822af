"""How a job is laid out: each group's role, each rank's stage, and who does the same work."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

from torch_otel.model import names, ranks
from torch_otel.model.outline import Outline
from torch_otel.report import words
from torch_otel.report.collected.run import Run
from torch_otel.report.facts.layout import roles


class Role(NamedTuple):
    """What a group is for, and who says so. The source is `traffic` where it is inferred."""

    name: str
    source: str

    @property
    def inferred(self) -> bool:
        return self.source == "traffic"


class Layout:
    """A library's word outranks what is inferred from traffic. Nothing changes once it is made."""

    def __init__(self, run: Run, outlines: Mapping[int, Outline]) -> None:
        """`outlines` has one step of each rank that has any."""
        self._run = run
        self.roles = {group: Role(*declared) for group, declared in run.roles.items()}
        self.stages = {
            n: rank.pipeline.first_stage for n, rank in run.ranks.items() if rank.pipeline
        }
        """By rank, its place in its pipeline. Empty for a job with none."""
        chains, self._links = roles.pipelines({} if self.stages else outlines)
        for chain, groups in chains:
            self.stages.update({rank: place for place, rank in enumerate(chain)})
            for group in groups:
                self.roles.setdefault(group, Role("pipeline", "traffic"))
        self._infer_collectives(outlines)
        self._stage_sizes = Counter(self.stages.values())

    @property
    def sizes(self) -> dict[str, int]:
        """Of each dimension. `data` counts the copies of the model that get different samples."""
        found = {role: self._size_of(role) for role in ("tensor", "context", "expert")}
        pipeline = max(self._size_of("pipeline", declared=True), len(self._stage_sizes), 1)
        data = max(self._run.world_size // (found["tensor"] * found["context"] * pipeline), 1)
        others = {role: found[role] for role in ("context", "expert") if found[role] > 1}
        return {"data": data, "tensor": found["tensor"], "pipeline": pipeline, **others}

    def replicas(self) -> list[set[int]]:
        """The sets of ranks that work on the same samples."""
        sets = {rank: {rank} for rank in (*self._run.ranks, *self._run.missing_ranks)}
        sharing = [
            self._run.members[group]
            for group, role in self.roles.items()
            if role.name in names.SHARING_ROLES and not (role.name == "pipeline" and role.inferred)
        ]
        for members in (*sharing, *self._links):
            distinct = {id(sets[rank]): sets[rank] for rank in members if rank in sets}
            merged = set[int]().union(*distinct.values())
            sets.update(dict.fromkeys(merged, merged))
        return [
            each & self._run.ranks.keys() for each in {id(s): s for s in sets.values()}.values()
        ]

    def work_of(self, rank: int) -> Hashable:
        """Equal for ranks that do the same work, which only they can be compared on.

        Those are the ranks of one stage. Where a stage has one rank, they are the stages with as many
        parameters, apart from the last, which computes the loss too.
        """
        stage = self.stages.get(rank)
        if stage is None and (self.stages or self._links):
            return "unplaced", rank  # its pipeline has a missing rank, so its stage is unknown
        if stage is None or self._stage_sizes[stage] > 1:
            return stage
        pipeline = self._run.ranks[rank].pipeline
        if pipeline and pipeline.parameters and not pipeline.has_last_stage:
            return "parameters", pipeline.parameters
        return stage

    def ranks_of(self, stage: int) -> list[int]:
        return sorted(rank for rank, place in self.stages.items() if place == stage)

    def name(self, group: str) -> str:
        """As in "the tensor group of ranks 0, 1"."""
        role, members = self.roles.get(group), self._run.members.get(group)
        kind = f"the {role.name.replace('_', ' ')} group" if role else f"group {group}"
        return f"{kind} of {words.rank_list(members)}" if members else kind

    def summarize_groups(self) -> list[dict[str, Any]]:
        return [
            {
                "group": group,
                "ranks": ranks.pack(members),
                "role": role.name if (role := self.roles.get(group)) else None,
                "source": role.source if role else None,
                "inferred": bool(role and role.inferred),
                "mesh_dimension": self._run.mesh_dimensions.get(group),
            }
            for group, members in sorted(self._run.members.items())
            if members
        ]

    def _infer_collectives(self, outlines: Mapping[int, Outline]) -> None:
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        for outline in outlines.values():
            if any(
                request.group not in self.roles for request in {call[0] for call in outline.calls}
            ):
                for group, role in roles.of_collectives(outline).items():
                    votes[group][role] += 1
        for group, counts in votes.items():
            # Ranks of different stages share no layer, apart from tied embeddings.
            if self._in_one_stage(self._run.members[group]):
                self.roles.setdefault(group, Role(counts.most_common(1)[0][0], "traffic"))

    def _in_one_stage(self, members: Collection[int]) -> bool:
        return len({self.stages[rank] for rank in members if rank in self.stages}) <= 1

    def _size_of(self, role: str, *, declared: bool = False) -> int:
        groups = (
            g for g, r in self.roles.items() if r.name == role and not (declared and r.inferred)
        )
        return max((len(self._run.members[group]) for group in groups), default=1) or 1
