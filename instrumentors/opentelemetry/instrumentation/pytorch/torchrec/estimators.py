"""One span per estimator run: what it assumed, and the range of what it estimated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from opentelemetry.instrumentation.pytorch.torchrec import planner
from opentelemetry.instrumentation.pytorch.torchrec.reading import class_name, gather, text

from torch_otel.model import names
from torch_otel.model.records import Attributes
from torch_otel.probe import (
    Call,
    Probe,
    count_dropped,
)

MOST_SPANS_IN_A_PLAN = 32
"""Some proposers estimate again for every proposal."""
_BANDWIDTHS = {
    "hbm": "hbm_mem_bw",
    "ddr": "ddr_mem_bw",
    "ssd": "ssd_mem_bw",
    "hbm_to_ddr": "hbm_to_ddr_mem_bw",
    "intra_host": "intra_host_bw",
    "inter_host": "inter_host_bw",
}
_PIPELINE_TYPE = names.ESTIMATE_PREFIX + "pipeline_type"


def install(probe: Probe) -> None:

    def estimate(call: Call) -> Iterator[None]:
        estimator, search = call.args[0], planner.local.search
        options = call.argument(1, "sharding_options")
        if search is not None:
            search.estimates += 1
            if search.estimates > MOST_SPANS_IN_A_PLAN:
                count_dropped("spans")
                return
        topology = _topology(estimator) or (search and _topology(search.planner))
        attributes = _inputs(estimator, topology, options, call.argument(2, "sharder_data_map"))
        if search is not None and _PIPELINE_TYPE in attributes:
            search.pipeline_types.append(attributes[_PIPELINE_TYPE])
        with probe.operation(call, names.ESTIMATE, attributes) as operation:
            yield
            if call.error is None:
                operation.attributes.update(_outputs(options))

    probe.when_imported(
        "torchrec.distributed.planner.types",
        lambda module: probe.observe_subclasses(module.ShardEstimator, "estimate", estimate),
    )


def _topology(holder: Any) -> Any:
    return getattr(holder, "_topology", None) or getattr(holder, "topology", None)


def _inputs(estimator: Any, topology: Any, options: Any, sharders: Any) -> Attributes:
    def caching_ratio(option: Any) -> float | None:
        sharder = (sharders or {}).get(getattr(option, "module_type_key", None))
        shared = (getattr(sharder, "fused_params", None) or {}).get("cache_load_factor")
        return shared if option.cache_load_factor is None else option.cache_load_factor

    pipeline_type = getattr(estimator, "_pipeline_type", None)
    readers: dict[str, Callable[[], Any]] = {
        "class": lambda: class_name(estimator),
        "options": lambda: len(options),
        "pipeline_type": lambda: pipeline_type and text(pipeline_type),
        "is_inference": lambda: getattr(estimator, "_is_inference", None),
        **_range("pooling_factor", lambda: [float(n) for o in options for n in o.input_lengths]),
        **_range("caching_ratio", lambda: [caching_ratio(option) for option in options]),
    }
    if topology:
        for name, field in _BANDWIDTHS.items():
            readers[f"bandwidth.{name}"] = partial(_bandwidth, estimator, topology, field)
    return gather(names.ESTIMATE_PREFIX, readers)


def _bandwidth(estimator: Any, topology: Any, field: str) -> float:
    """In bytes per second. TorchRec's are per millisecond, and a hardware config may override."""
    config = getattr(getattr(estimator, "_estimator", estimator), "_config", None)
    plain = next((c for c in type(config).__mro__ if c.__name__ == "HardwarePerfConfig"), None)
    configured = getattr(config, field, None)
    overridden = configured is not None and configured != getattr(plain, field, None)
    return float(configured if overridden else getattr(topology, field)) * 1000  # type: ignore[arg-type]


def _outputs(options: Any) -> Attributes:
    def totals(part: str, read: Callable[[Any], float]) -> list[float]:
        filled = (o for o in options if all(getattr(shard, part) is not None for shard in o.shards))
        return [sum(read(getattr(shard, part)) for shard in option.shards) for option in filled]

    readers = {
        **_range("cost", lambda: totals("perf", lambda perf: perf.total / 1000)),
        **_range("hbm", lambda: totals("storage", lambda storage: storage.hbm)),
        **_range("ddr", lambda: totals("storage", lambda storage: storage.ddr)),
    }
    return gather(names.ESTIMATE_PREFIX, readers)


def _range(name: str, values: Callable[[], list[Any]]) -> dict[str, Callable[[], Any]]:
    return {
        f"{name}.min": lambda: min((v for v in values() if v is not None), default=None),
        f"{name}.max": lambda: max((v for v in values() if v is not None), default=None),
    }
