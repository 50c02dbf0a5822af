"""`plan` and `collective_plan`. The parts that a plan calls report to it while it runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.observing import (
    Call,
    observe,
    observe_subclasses,
    operation,
)
from opentelemetry.instrumentation.pytorch.torchrec import plans
from opentelemetry.instrumentation.pytorch.torchrec.plans import Search
from opentelemetry.instrumentation.pytorch.torchrec.reading import attempt, class_name, text
from torchrec.distributed.types import ShardingPlanner

from torch_otel.capture.patches import Patches
from torch_otel.capture.recorder import Recorder
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model import names
from torch_otel.model.records import Failure, Operation

EXPORT_WAIT_S = 1.0


class _Local(threading.local):
    search: Search | None = None


local = _Local()


def install(patches: Patches, runtime: Runtime) -> None:
    def plan(call: Call) -> Iterator[None]:
        search = Search(call.args[0], call.argument(1, "module"), call.argument(2, "sharders"))

        def describe(record: Operation) -> None:
            local.search = None
            _describe(runtime.recorder, record, search, call)

        inputs = plans.inputs(search)
        local.search = search
        yield from operation(runtime.recorder, call, names.PLAN, inputs, describe)
        runtime.flush(EXPORT_WAIT_S)  # the next thing to happen may be an out-of-memory kill

    def collective_plan(call: Call) -> Iterator[None] | None:
        def describe(record: Operation) -> None:
            if call.error is None:
                record.attributes[names.PLAN_FINGERPRINT] = plans.fingerprint(call.result)

        if not torch.distributed.is_initialized():
            return None
        if torch.distributed.get_rank(call.argument(3, "pg")) == 0:
            return None  # this rank plans
        attributes = {names.PLAN_PREFIX + "planner": class_name(call.args[0])}
        return operation(runtime.recorder, call, names.PLAN_WAIT, attributes, describe)

    def patch_parts(module: Any) -> None:
        observe_subclasses(patches, module.StorageReservation, "reserve", _reserve)
        observe_subclasses(patches, module.Enumerator, "enumerate", _enumerate)
        observe_subclasses(patches, module.Partitioner, "partition", _partition)

    observe_subclasses(patches, ShardingPlanner, "plan", plan)
    observe_subclasses(patches, ShardingPlanner, "collective_plan", collective_plan)
    patches.when_imported("torchrec.distributed.planner.types", patch_parts)
    patches.when_imported(
        "torchrec.distributed.planner.planners",
        lambda module: observe(patches, module, "to_sharding_plan", _choose),
    )


def _describe(recorder: Recorder, record: Operation, search: Search, call: Call) -> None:
    labels = {names.ERROR_TYPE: Failure.of(call.error).type} if call.error else {}
    recorder.points.append((names.PLAN_DURATION, perf_counter() - record.start, labels))
    record.attributes.update(plans.effort(search))
    if call.error is not None:
        record.attributes.update(plans.failure(search, call.error))
    else:
        record.attributes.update(plans.result(search, call.result))
    tables = attempt(lambda: plans.tables(search, call.result), names.TABLE_EVENT) or []
    record.attributes[names.PLAN_PREFIX + "tables"] = len(tables)
    record.events = [(names.TABLE_EVENT, table) for table in tables]
    record.omitted_events_attribute = names.PLAN_TABLES_OMITTED
    if found := record.attributes.get(names.PLAN_FINGERPRINT):
        recorder.crash_notes[names.PLAN_FINGERPRINT] = found
    for tier in ("hbm", "ddr"):
        for statistic, which in (("max", "fullest"), ("mean", "mean")):
            if (
                size := record.attributes.get(f"{names.PLAN_PREFIX}{tier}.{statistic}")
            ) is not None:
                labels = {names.PLAN_TIER: tier, names.PLAN_STATISTIC: which}
                recorder.set_gauge(names.PLAN_MEMORY, size, labels)


def _reserve(call: Call) -> Iterator[None]:
    if search := local.search:
        yield
        search.reserved = call.result


def _enumerate(call: Call) -> Iterator[None]:
    if search := local.search:
        start = perf_counter()
        yield
        search.enumerate_time += perf_counter() - start
        search.options = call.result


def _partition(call: Call) -> Iterator[None]:
    if search := local.search:
        start = perf_counter()
        yield
        search.partition_time += perf_counter() - start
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
