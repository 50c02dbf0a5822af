"""Finds ranks that wait for a core: because of the job's own threads, or of a neighbour."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from torch_otel.model import names
from torch_otel.model.ranks import unpack
from torch_otel.report import words
from torch_otel.report.collected.run import Rank
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    from_saving,
    is_worth_fixing,
    who_does,
)
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.layout import hosts
from torch_otel.report.facts.steps import lateness, savings
from torch_otel.report.facts.steps.loaders import Loader


class _Host(NamedTuple):
    name: str
    ranks: list[int]
    threads: int
    cores: int
    queued: float
    """The share of the run in which its ranks' main threads were waiting for a core."""


def find_oversubscription(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    """Some steps escape the contention, so each part's quickest shows what it takes without."""
    crowded = [
        host
        for host in _hosts(analysis)
        if host.threads > max(host.cores, len(host.ranks))
        and host.queued >= thresholds.BOTTLENECK_SHARE
    ]
    if not crowded:
        return []
    host, ranks = crowded[0], sorted(rank for each in crowded for rank in each.ranks)
    table = analysis.table.one_by_one().only(ranks)
    if len(later := table.since(1)) < thresholds.LEAST_STEPS:
        return []
    parts = [later[part] for part in ("data", *names.COMPUTE, "other", "waiting")]
    usual, best = (float(sum(map(of, parts))) for of in (np.nanmean, np.nanmin))
    share = (usual - best) * later.steps / table.seconds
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


def find_contention(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    """Only on hosts where every thread and loader worker of the job could have a core to itself."""
    workers = Loader(analysis).workers or 0
    roomy = [h for h in _hosts(analysis) if h.threads + workers * len(h.ranks) <= h.cores]
    apart = analysis.run.ranks.keys() - {rank for host in roomy for rank in host.ranks}
    saving = savings.of(analysis, "queued", apart, part=lateness.queued)
    if not is_worth_fixing(saving):
        return []
    named = words.host_list(hosts.of(analysis.run, saving.ranks)) or "the host"
    host = next(host for host in roomy if saving.ranks[0] in host.ranks)
    return [
        from_saving(
            "cpu_contention",
            saving,
            f"Something else is using the cores of {named}: {who_does(analysis, saving.ranks, 'wait')} "
            f"{words.seconds(saving.seconds / saving.steps)} a step for one. "
            f"Cores of its own would win the job back up to {saving.share:.0%}.",
            [
                f"The job runs {words.count(host.threads, 'compute thread')} on "
                f"{words.count(host.cores, 'core')} there, which doesn't explain it.",
                "The kernel counted that time on its run queue.",
            ],
            f"Look at the other processes on {named}, with top. Ask the scheduler for exclusive cores.",
            None,
        )
    ]


def lesser_waits(analysis: Analysis) -> Iterator[str]:
    """A note, for waiting that clears a rank of blame, and that is too brief or unclear to advise on."""
    saving = savings.of(analysis, "queued", part=lateness.queued)
    if saving.share < thresholds.LATE_SHARE or saving.seconds < thresholds.NOTICEABLE_RUN_S:
        return
    if not (find_contention(analysis, []) or find_oversubscription(analysis, [])):
        yield (
            f"Waiting for a core on {words.rank_list(saving.ranks)} cost the job up to "
            f"{saving.share:.0%}. The job's own threads and loader workers may be why, or a neighbour."
        )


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
