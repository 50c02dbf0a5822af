"""The training loader's options, and its waits for an epoch's first batch apart from the rest."""

from __future__ import annotations

from typing import Any

import numpy as np

from torch_otel.model import names
from torch_otel.report import arrays
from torch_otel.report.arrays import Array
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps.table import Table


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
        table = analysis.table.one_by_one()
        later = table["data"][table["first_batch"] == 0]
        # With one batch to a pass and no workers to start, all of the wait is the batch's own cost.
        self._usual_wait = np.median(later) if len(later) else 0.0 if self.workers else np.inf

    def start_up(self, table: Table) -> Array:
        """What first batches take beyond the usual wait."""
        beyond = (table.peak("first_batch") - self._usual_wait).clip(0)
        share = np.nan_to_num(arrays.ratio(beyond, table.peak("first_batch")))
        return np.asarray(table["first_batch"] * share)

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
