"""Attributes of a planning run: its inputs, its result and why it failed. Pure functions."""

from __future__ import annotations

import dataclasses
import hashlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from opentelemetry.instrumentation.pytorch.torchrec.reading import (
    MOST_DESCRIBED,
    MOST_LISTED,
    TIERS,
    attempt,
    class_name,
    gather,
    text,
)

from torch_otel.model import names, ranks
from torch_otel.model.records import Attributes

Readers = dict[str, Callable[[], Any]]


@dataclass
class Search:
    """What one run of `plan` did. The planner's own fields may be left from an earlier run."""

    planner: Any
    module: Any
    sharders: Any
    reserved: Any = None
    """The topology less the reservation."""
    options: Any = None
    chosen: Any = None
    proposals: int = 0
    feasible: int = 0
    estimates: int = 0
    enumerate_time: float = 0.0
    partition_time: float = 0.0
    least_storage: tuple[int, ...] | None = None
    """By tier, of the smallest proposal that didn't fit."""
    partition_error: str | None = None
    pipeline_types: list[str] = field(default_factory=list)


def inputs(search: Search) -> Attributes:
    planner = search.planner
    if not hasattr(planner, "_topology") and not hasattr(planner, "_enumerator"):
        return {names.PLAN_PREFIX + "planner": class_name(planner)}  # a planner of another kind
    readers: Readers = {
        "planner": lambda: class_name(planner),
        "world_size": lambda: planner._topology.world_size,
        "local_world_size": lambda: planner._topology.local_world_size,
        "compute_device": lambda: planner._topology.compute_device,
        "batch_size": lambda: planner._batch_size,
        "sharders": lambda: [class_name(each) for each in search.sharders or ()][:MOST_DESCRIBED],
        "constraints.count": lambda: len(planner._constraints or ()),
        "constraints": lambda: _constraints(planner._constraints or {}),
        "reservation.class": lambda: class_name(planner._storage_reservation),
        "reservation.percentage": lambda: getattr(
            planner._storage_reservation, "_percentage", None
        ),
    }
    for tier in TIERS:
        readers[f"{tier}.capacity"] = partial(_capacity, planner, tier)
    return gather(names.PLAN_PREFIX, readers)


def effort(search: Search) -> Attributes:
    readers: Readers = {
        "proposals": lambda: search.proposals,
        "feasible_proposals": lambda: search.feasible,
        "options": lambda: len(search.options or ()),
        "estimator_runs": lambda: search.estimates,
        "enumerate.duration": lambda: search.enumerate_time,
        "partition.duration": lambda: search.partition_time,
        "pipeline_type": lambda: next(iter(search.pipeline_types), None),
    }
    if search.reserved is not None:
        for part in ("dense", "input"):
            for tier in TIERS[:2]:
                readers[f"reservation.{part}.{tier}"] = partial(_reserved, search, part, tier)
    return gather(names.PLAN_PREFIX, readers)


def result(search: Search, plan: Any) -> Attributes:
    readers: Readers = {"fingerprint": lambda: fingerprint(plan)}
    if search.chosen is not None:
        for name in (*TIERS[:2], "cost"):
            values = attempt(
                partial(_per_rank, search, name), f"{names.PLAN_PREFIX}{name}.per_rank"
            )
            if values:
                readers.update(_spread(name, values))
    return gather(names.PLAN_PREFIX, readers)


def failure(search: Search, error: BaseException) -> Attributes:
    readers: Readers = {
        "error_type": lambda: text(getattr(error, "error_type", class_name(error))),
        "partition_error": lambda: search.partition_error,
    }
    for index, tier in enumerate(TIERS):
        readers[f"{tier}.required"] = partial(_required, search, index)
        readers[f"{tier}.available"] = partial(_available, search, tier)
    return gather(names.PLAN_PREFIX, readers)


def tables(search: Search, plan: Any) -> list[Attributes]:
    """The largest first. With no plan, they have a size and no place."""
    placements = dict(_placements(plan)) if plan is not None else {}
    options = {(option.path, option.name): option for option in search.chosen or ()}
    described = [
        _table(key, weight, placements.get(key), options.get(key) if placements else None)
        for key, weight in _weights(search).items()
        if plan is None or key in placements
    ]
    return sorted(described, key=lambda table: -table.get(names.TABLE_PREFIX + "size", 0))


def fingerprint(plan: Any) -> str:
    """Equal for two plans that put the same shards on the same ranks with the same kernels."""
    layout = [
        (
            key,
            placed.sharding_type,
            placed.compute_kernel,
            placed.ranks,
            [(s.shard_offsets, s.shard_sizes) for s in getattr(placed.sharding_spec, "shards", ())],
        )
        for key, placed in sorted(_placements(plan), key=lambda item: item[0])
    ]
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]


def storage_of(options: Any) -> tuple[int, ...]:
    storages = [shard.storage for option in options for shard in option.shards if shard.storage]
    return tuple(sum(getattr(storage, tier, 0) for storage in storages) for tier in TIERS)


def _placements(plan: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    for path, by_table in plan.plan.items():
        if isinstance(by_table, dict):
            for name, placed in by_table.items():
                yield (path, name), placed


def _weights(search: Search) -> dict[tuple[str, str], Any]:
    if options := search.chosen or search.options:
        return {(option.path, option.name): option.tensor for option in options}
    sharders = {sharder.module_type: sharder for sharder in search.sharders or ()}
    return {
        (path, name): weight
        for path, child in search.module.named_modules()
        if type(child) in sharders
        for name, weight in sharders[type(child)].shardable_parameters(child).items()
    }


def _table(key: tuple[str, str], weight: Any, placed: Any, option: Any) -> Attributes:
    readers: Readers = {
        "name": lambda: text(key[1]),
        "module": lambda: text(key[0]),
        "rows": lambda: weight.shape[0],
        "dimension": lambda: weight.shape[-1],
        "size": lambda: weight.numel() * weight.element_size(),
    }
    if placed is not None:
        readers["sharding_type"] = lambda: text(placed.sharding_type)
        readers["compute_kernel"] = lambda: text(placed.compute_kernel)
        readers["ranks"] = lambda: sorted(set(placed.ranks or ()))[:MOST_LISTED]
        readers["rank_set"] = lambda: text(ranks.pack(placed.ranks or ()))
    if option is not None:
        readers["shards"] = lambda: len(option.shards)
        readers["cost"] = lambda: option.total_perf / 1000
        readers["weights"] = lambda: (
            weight.element_size() * sum(shard.size[0] * shard.size[1] for shard in option.shards)
        )
        readers["overhead"] = lambda: max(0, sum(storage_of([option])) - readers["weights"]())
        for index, tier in enumerate(TIERS):
            readers[tier] = partial(lambda i: storage_of([option])[i], index)
    return gather(names.TABLE_PREFIX, readers)


def _constraints(constraints: dict[str, Any]) -> list[str]:
    def describe(name: str, constraint: Any) -> str:
        usual = type(constraint)()
        fields = (each.name for each in dataclasses.fields(constraint))
        unusual = (
            f"{f}={getattr(constraint, f)}"
            for f in fields
            if getattr(constraint, f) != getattr(usual, f)
        )
        return text(f"{name}: {', '.join(unusual)}")

    return [describe(*item) for item in list(constraints.items())[:MOST_DESCRIBED]]


def _capacity(planner: Any, tier: str) -> list[int]:
    return [getattr(device.storage, tier) for device in planner._topology.devices[:MOST_LISTED]]


def _reserved(search: Search, part: str, tier: str) -> int:
    """On each rank, for dense parameters or for input. Not every kind of reservation has them."""
    field_name = "_dense_storage" if part == "dense" else "_kjt_storage"
    return getattr(getattr(search.planner._storage_reservation, field_name, None), tier, 0)


def _per_rank(search: Search, name: str) -> list[float]:
    """As in TorchRec's statistics table: the shards and the reservation. Costs are in ms there."""
    topology = search.reserved or search.planner._topology
    base = (
        0.0
        if name == "cost"
        else _reserved(search, "dense", name) + _reserved(search, "input", name)
    )
    values = [base] * topology.world_size
    for option in search.chosen:
        for shard in option.shards:
            values[shard.rank] += (
                shard.perf.total / 1000 if name == "cost" else getattr(shard.storage, name)
            )
    return values


def _spread(name: str, values: list[float]) -> Readers:
    most, mean = max(values), statistics.fmean(values)
    return {
        f"{name}.per_rank": lambda: values[:MOST_LISTED],
        f"{name}.max": lambda: most,
        f"{name}.max_rank": lambda: values.index(most),
        f"{name}.mean": lambda: mean,
        f"{name}.imbalance": lambda: most / mean if mean else 1.0,
    }


def _required(search: Search, tier_index: int) -> int:
    """What the smallest proposal needed, or if none was made, the weights alone."""
    if search.least_storage is not None:
        return search.least_storage[tier_index]
    home = "ddr" if search.planner._topology.compute_device == "cpu" else "hbm"
    weights = _weights(search).values() if TIERS[tier_index] == home else ()
    return sum(weight.numel() * weight.element_size() for weight in weights)


def _available(search: Search, tier: str) -> int:
    topology = search.reserved or search.planner._topology
    return sum(getattr(device.storage, tier) for device in topology.devices)
