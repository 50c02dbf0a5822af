"""`plan` and `collective_plan`. The parts that a plan calls report to it while it runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from opentelemetry.instrumentation.pytorch.torchrec import plans
from opentelemetry.instrumentation.pytorch.torchrec.plans import Search
from opentelemetry.instrumentation.pytorch.torchrec.reading import attempt, class_name, text
from torchrec.distributed.types import ShardingPlanner

from torch_otel.model import names
from torch_otel.model.records import Failure
from torch_otel.probe import (
    Call,
    Probe,
)

if TYPE_CHECKING:
    from torch_otel.probe import Operation

EXPORT_WAIT_S = 1.0


class _Local(threading.local):
    search: Search | None = None


local = _Local()


def install(probe: Probe) -> None:
    def plan(call: Call) -> Iterator[None]:
        search = Search(call.args[0], call.argument(1, "module"), call.argument(2, "sharders"))
        with probe.operation(call, names.PLAN, plans.inputs(search)) as operation:
            outer, local.search = local.search, search
            try:
                yield
            finally:
                local.search = outer
            _describe(probe, operation, search, call)
        probe.process.flush(EXPORT_WAIT_S)  # the next thing to happen may be an out-of-memory kill

    def collective_plan(call: Call) -> Iterator[None]:
        if not torch.distributed.is_initialized():
            return
        if torch.distributed.get_rank(call.argument(3, "pg")) == 0:
            return  # this rank plans
        attributes = {names.PLAN_PREFIX + "planner": class_name(call.args[0])}
        with probe.operation(call, names.PLAN_WAIT, attributes) as operation:
            yield
            if call.error is None:
                operation.attributes[names.PLAN_FINGERPRINT] = plans.fingerprint(call.result)

    def patch_parts(module: Any) -> None:
        probe.observe_subclasses(module.StorageReservation, "reserve", _reserve)
        probe.observe_subclasses(
            module.Enumerator, "enumerate", lambda call: _enumerate(probe, call)
        )
        probe.observe_subclasses(
            module.Partitioner, "partition", lambda call: _partition(probe, call)
        )

    probe.observe_subclasses(ShardingPlanner, "plan", plan)
    probe.observe_subclasses(ShardingPlanner, "collective_plan", collective_plan)
    probe.when_imported("torchrec.distributed.planner.types", patch_parts)
    probe.when_imported(
        "torchrec.distributed.planner.planners",
        lambda module: probe.observe(module, "to_sharding_plan", _choose),
    )


def _describe(probe: Probe, operation: Operation, search: Search, call: Call) -> None:
    labels = {names.ERROR_TYPE: Failure.of(call.error).type} if call.error is not None else {}
    probe.measure(names.PLAN_DURATION, probe.now() - operation.start, labels)
    operation.attributes.update(plans.effort(search))
    if call.error is not None:
        operation.attributes.update(plans.failure(search, call.error))
    else:
        operation.attributes.update(plans.result(search, call.result))
    tables = attempt(lambda: plans.tables(search, call.result), names.TABLE_EVENT) or []
    operation.attributes[names.PLAN_PREFIX + "tables"] = len(tables)
    operation.events = [(names.TABLE_EVENT, table) for table in tables]
    operation.omitted_events_attribute = names.PLAN_TABLES_OMITTED
    if found := operation.attributes.get(names.PLAN_FINGERPRINT):
        probe.process.add_crash_note(names.PLAN_FINGERPRINT, found)
    for tier in ("hbm", "ddr"):
        for statistic, which in (("max", "fullest"), ("mean", "mean")):
            if (
                size := operation.attributes.get(f"{names.PLAN_PREFIX}{tier}.{statistic}")
            ) is not None:
                labels = {names.PLAN_TIER: tier, names.PLAN_STATISTIC: which}
                probe.measure(names.PLAN_MEMORY, size, labels)


def _reserve(call: Call) -> Iterator[None]:
    if search := local.search:
        yield
        search.reserved = call.result


def _enumerate(probe: Probe, call: Call) -> Iterator[None]:
    if search := local.search:
        start = probe.now()
        yield
        search.enumerate_time += probe.now() - start
        search.options = call.result


def _partition(probe: Probe, call: Call) -> Iterator[None]:
    if search := local.search:
        start = probe.now()
        yield
        search.partition_time += probe.now() - start
        search.proposals += 1
        if call.error is None:
            search.feasible += 1
        else:
            search.partition_error = text(call.error)
            needed = plans.storage_of(call.argument(1, "proposal"))
            search.least_storage = min(needed, search.least_storage or needed)


def _choose(call: Call) -> None:
    if local.search:
        local.search.chosen = call.argument(0, "sharding_options")
