"""Finds hosts whose ranks have more threads than cores, and are slowed by it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.model.ranks import unpack
from torch_otel.report import words
from torch_otel.report.collected.run import Rank
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.facts import Analysis


class _Host(NamedTuple):
    name: str
    ranks: list[int]
    threads: int
    cores: int
    queued: float
    """The share of the run in which its ranks' main threads were waiting for a core."""


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    """Some steps escape the contention, so each part's quickest shows what it takes without."""
    crowded = [
        host
        for host in _hosts(analysis)
        if host.threads > max(host.cores, len(host.ranks))
        and host.queued >= thresholds.CONTENDED_SHARE
    ]
    if not crowded:
        return []
    host, ranks = crowded[0], sorted(rank for each in crowded for rank in each.ranks)
    rows = [row for rank in ranks for step, row in analysis.rows[rank].items() if step]
    if len(rows) < thresholds.LEAST_STEPS * len(ranks):
        return []
    parts = ("data", *names.COMPUTE, "other", "waiting")
    usual, best = (
        sum(of([row.seconds_in(part) for row in rows]) for part in parts) for of in (fmean, min)
    )
    share = (usual - best) * len(rows) / len(ranks) / analysis.covered
    if share < thresholds.BOTTLENECK_SHARE:
        return []
    each = max(host.cores // len(host.ranks), 1)
    return [
        Bottleneck(
            "oversubscription",
            share,
            ranks,
            f"{words.count(len(host.ranks), 'rank')} on {host.name} run {host.threads} threads on "
            f"{words.count(host.cores, 'core')}. With {words.count(each, 'thread')} a rank, "
            f"the job would win back about {share:.0%}.",
            [
                f"Their main threads waited for a core for {host.queued:.0%} of the run.",
                f"A step takes {words.seconds(usual)}, and {words.seconds(best)} with each phase at its quickest.",
                *([f"{len(crowded)} hosts are like this."] if len(crowded) > 1 else []),
            ],
            f"Set OMP_NUM_THREADS={each}, which is the cores divided by the ranks, "
            "and remove any torch.set_num_threads() that asks for more.",
        )
    ]


def _hosts(analysis: Analysis) -> Iterator[_Host]:
    by_host: dict[str, dict[int, Rank]] = defaultdict(dict)
    for number, rank in analysis.run.ranks.items():
        if {names.RUN_THREADS, names.RUN_CORES, names.RUN_CPU_QUEUED} <= rank.summary.keys():
            by_host[rank.host or "one host"][number] = rank
    for name, ranks in sorted(by_host.items()):
        said = [rank.summary for rank in ranks.values()]
        cores = len({core for each in said for core in unpack(str(each[names.RUN_CORES]))})
        quota = max(float(each.get(names.RUN_CPU_QUOTA, cores)) for each in said)
        threads = sum(int(each[names.RUN_THREADS]) for each in said)
        seconds = max(rank.totals.seconds if rank.totals else 0.0 for rank in ranks.values())
        queued = fmean(float(each[names.RUN_CPU_QUEUED]) for each in said) / (seconds or 1.0)
        yield _Host(name, sorted(ranks), threads, max(min(cores, int(quota)), 1), min(queued, 1.0))
