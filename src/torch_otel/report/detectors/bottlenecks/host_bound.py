"""Finds a device that runs out of work while the host is still issuing it."""

from __future__ import annotations

import numpy as np

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.arrays import Array
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    from_saving,
    is_worth_fixing,
    line_of,
    mainly_at,
)
from torch_otel.report.detectors.bottlenecks import host_syncs
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.steps import savings
from torch_otel.report.facts.steps.table import Table


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    saving = savings.of(analysis, "device_idle", stragglers, part=_idle_in_phases)
    # While the host waits for a copy the device is busy, though it has caught up by the next event.
    if copying := sum(
        places.mean_shares(analysis.run, saving.ranks, [names.COPYING_BACK]).values()
    ):
        left = max(1 - copying / (saving.share or 1), 0.0)
        saving = saving._replace(
            by_row=saving.by_row * left, peaks=saving.peaks * left, share=saving.share * left
        )
    if not is_worth_fixing(saving):
        return []
    compute = savings.of(analysis, "forward", stragglers, part=_compute)
    place = line_of(analysis, saving, names.COMPUTE)
    if saving.seconds < thresholds.HOST_PACED_SHARE * compute.seconds:
        return []
    if host_syncs.find(analysis, stragglers):
        return []  # that is why the device is idle
    return [
        from_saving(
            "host_bound",
            saving,
            f"The GPU waits for the host for up to {saving.share:.0%} of the run: Python takes "
            f"{words.seconds(saving.seconds / saving.steps)} a step to issue its work{mainly_at(place)}. "
            "Issuing it quicker would win back up to that much.",
            [
                f"In {saving.seconds / compute.seconds:.0%} of forward, backward and the optimizer, the GPU "
                "had finished by the time that the host had.",
                "The profiler slows the host, so this is an upper bound."
                if saving.is_sample
                else "The kernels that ran in those stretches can't be seen, so this is an upper bound.",
            ],
            "Use larger batches, torch.compile or CUDA graphs, and a fused optimizer. "
            "Move Python work out of the model, and look for lines that read a value back from the GPU.",
            place,
        )
    ]


def _compute(table: Table) -> Array:
    return np.asarray(np.add.reduce([table[phase] for phase in names.COMPUTE]))


def _idle_in_phases(table: Table) -> Array:
    """A device idles through data waits, checkpoints and the like as well, which have rules of their own."""
    compute = _compute(table)
    return np.asarray(
        (table["device_idle"] - table["own"] - table["interrupted"] + compute).clip(0, compute)
    )
