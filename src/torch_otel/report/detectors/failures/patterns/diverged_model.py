"""Ranks ran different modules, or parameters got no gradient."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors.failures.patterns.explanation import (
    Explanation,
    alone,
    is_out_of_step,
    its_peers,
)
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.positions import Scene

_DDP_ERROR = "Expected to have finished reduction in the prior iteration"
_UNUSED = (
    "Set find_unused_parameters=True, or use every parameter in every step. "
    "TORCH_DISTRIBUTED_DEBUG=INFO names the parameters."
)
_SAME_MODULES = (
    "Run the same sharded modules, in the same order, on every rank: decide on a branch together."
)


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    exits = {rank: analysis.run.ranks[rank].exit for rank in finding.ranks if rank in scene}
    raised = [rank for rank, end in exits.items() if end and _DDP_ERROR in (end.error or "")]
    departed = alone(scene, "expected")
    if not (raised or (departed and is_out_of_step(finding, scene))):
        return None
    ranks = raised or list(departed)
    odd = min(
        (departed[rank] for rank in ranks if rank in departed),
        key=lambda o: o["step"],
        default=None,
    )
    who, when = words.rank_list(ranks), f" in step {odd['step']}" if odd else ""
    if odd is None or raised or "bucket" in str(odd["expected"]):
        summary = f"On {who} some parameters got no gradient{when}, so DDP never reduced them"
        return Explanation("diverged_model", ranks, f"{summary}{its_peers(scene, ranks)}.", _UNUSED)
    return Explanation(
        "diverged_model",
        ranks,
        f"{words.sentence(who)} ran other modules{when}: it issued {odd['got'] or 'nothing'} where earlier "
        f"steps had {odd['expected'] or 'nothing more'}{its_peers(scene, ranks)}.",
        _SAME_MODULES,
    )
