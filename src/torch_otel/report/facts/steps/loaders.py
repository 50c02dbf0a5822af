"""The training loader's options, and its waits for an epoch's first batch apart from the rest."""

from __future__ import annotations

from statistics import median
from typing import Any

from torch_otel.model import names
from torch_otel.report.collected.run import Row
from torch_otel.report.facts import Analysis


class Loader:
    """As the lowest rank that has one describes it."""

    def __init__(self, analysis: Analysis) -> None:
        summaries = (rank.summary for _, rank in sorted(analysis.run.ranks.items()))
        described = (
            {
                k.removeprefix(names.RUN_LOADER): v
                for k, v in each.items()
                if k.startswith(names.RUN_LOADER)
            }
            for each in summaries
        )
        self.options: dict[str, Any] = next(filter(None, described), {})
        self.workers: int | None = self.options.get("num_workers")
        rows = (row for by_rank in analysis.by_step.values() for row in by_rank.values())
        later = [row.seconds_in("data") for row in rows if not row.first_batch]
        # With one batch to a pass and no workers to start, all of the wait is the batch's own cost.
        self.usual_wait = median(later) if later else 0.0 if self.workers else float("inf")

    def start_up(self, row: Row) -> float:
        return max(row.first_batch - self.usual_wait, 0.0)

    def __str__(self) -> str:
        dataset = f" over {self.options['dataset']}" if "dataset" in self.options else ""
        shown = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
        options = ", ".join(
            f"{name}={self.options[name]}" for name in shown if name in self.options
        )
        return (
            f"The loader{dataset} has {options}."
            if options
            else "No DataLoader's options are known."
        )
