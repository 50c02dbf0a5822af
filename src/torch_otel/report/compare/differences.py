"""What was set differently in two runs."""

from __future__ import annotations

import math
from typing import Any

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.compare.side import Side
from torch_otel.report.facts.layout import plan
from torch_otel.report.facts.steps.loaders import Loader

_VERSIONS = {
    "torch_version": names.TORCH_VERSION,
    "backend": names.BACKEND,
    "backend_version": names.BACKEND_VERSION,
    "accelerator_version": names.ACCELERATOR_VERSION,
    "driver_version": names.DRIVER_VERSION,
}
_DDP_OPTIONS = (
    "bucket_cap_bytes",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
    "broadcast_buffers",
    "has_sync_bn",
    "module_name",
    "total_parameter_size_bytes",
    "dtypes",
)
_SAME_ITEMS = 0.02
"""Short last batches move the mean a little."""


def between(baseline: Side, candidate: Side) -> list[dict[str, Any]]:
    """Only what both runs recorded, since a missing value may well be the same."""
    old, new = _settings(baseline), _settings(candidate)
    found = [name for name in old if name in new and not _same(name, old[name], new[name])]
    for name in [name for name in found if name.startswith("torchrec.table.")][words.MANY :]:
        found.remove(name)  # the fingerprint stands for the rest
    return [{"name": name, "baseline": old[name], "candidate": new[name]} for name in found]


def _same(name: str, old: Any, new: Any) -> bool:
    return (
        math.isclose(old, new, rel_tol=_SAME_ITEMS)
        if name.endswith("_per_step")
        else bool(old == new)
    )


def _settings(side: Side) -> dict[str, Any]:
    run, analysis = side.run, side.analysis
    found: dict[str, Any] = {
        key: run.attribute(names.SETUP, name) for key, name in _VERSIONS.items()
    }
    summary = run.ranks[min(run.ranks)].summary
    found |= {"device": summary.get(names.RUN_DEVICE), "threads": summary.get(names.RUN_THREADS)}
    found["world_size"] = run.world_size
    sizes = {"expert": 1, "context": 1} | analysis.layout.sizes
    found |= {f"layout.{name}": size for name, size in sizes.items()}
    if run.is_itemized and analysis.layout.roles:
        found["layout.roles"] = sorted({role.name for role in analysis.layout.roles.values()})
    if pipeline := analysis.pipeline:
        found |= {
            "pipeline.schedule": pipeline.schedule,
            "pipeline.microbatches": pipeline.microbatches,
        }
    if not run.missing_ranks:
        found["hosts"] = len({rank.host for rank in run.ranks.values()} - {None}) or None
        found |= {f"{unit}_per_step": round(count, 2) for unit, count in side.items.items()}
    found |= {f"loader.{name}": value for name, value in Loader(analysis).options.items()}
    if wrapped := run.named.get(names.DDP_INIT):
        # TorchRec wraps its data-parallel tables first, if the plan has any, and the model last.
        options = {name: wrapped[-1].attributes.get(names.DDP + name) for name in _DDP_OPTIONS}
        options |= {
            "static_graph": bool(options["static_graph"]),
            "comm_hook": run.comm_hook or "none",
        }
        found |= {f"ddp.{name}": value for name, value in options.items()}
    if planned := plan.summarize(run):
        found |= {
            "torchrec.plan": planned["fingerprint"],
            "torchrec.pipelines": planned["pipelines"],
        }
        for table in planned["tables"]:
            how = (table.get(key) for key in ("sharding_type", "compute_kernel", "rank_set"))
            found[f"torchrec.table.{table['name']}"] = "{}, {}, on ranks {}".format(*how)
    return {name: value for name, value in found.items() if value is not None}
