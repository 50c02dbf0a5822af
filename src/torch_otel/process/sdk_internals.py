"""Every use of OpenTelemetry's private parts. They hold for the SDK's 1.42 to 1.46.

On any other version, what has a public equivalent uses that. The rest have none, and are looked
up with a default, so a change in the SDK costs a safeguard and nothing else. test_sdk_internals.py
shows each at work, on the oldest and newest SDK.
"""

from __future__ import annotations

import atexit
import copy
import importlib.util
import inspect
import logging
import operator
import random
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.metrics import Histogram
from opentelemetry.sdk import version

from torch_otel.capture import guard
from torch_otel.capture.patching.lookalikes import Function
from torch_otel.capture.patching.patches import Patches
from torch_otel.process.fork_gate import gate

if TYPE_CHECKING:
    from torch_otel.model.records import Attributes

_KNOWN_VERSIONS = tuple(f"1.{minor}." for minor in range(42, 47))
_NO_SPAN = Context({"torch_otel": None})  # an empty one would be replaced by the current one
_GRPC_EXPORTER = "opentelemetry.exporter.otlp.proto.grpc.exporter"
_EXPORTER_MODULES = (
    "opentelemetry.exporter.otlp.common.http",
    _GRPC_EXPORTER,
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "opentelemetry.exporter.otlp.proto.http.metric_exporter",
)


def logs_module(package: str, inside: str = "", name: str = "logs") -> Any:
    """Before OpenTelemetry 1.46, the modules for logs had a leading underscore."""
    public, private = (f"opentelemetry{package}.{prefix}{name}" for prefix in ("", "_"))
    return importlib.import_module(
        (public if importlib.util.find_spec(public) else private) + inside
    )


def is_known_version() -> bool:
    return version.__version__.startswith(_KNOWN_VERSIONS)


def record_many(histogram: Histogram, values: Sequence[float], attributes: Attributes) -> None:
    """`record` for each value. It finds the series once, and adds to its buckets in bulk.

    The public API takes one value at a time, for 12 µs against 0.04 (`make bench ARGS=histograms`).
    That would nearly double what a collective costs.
    """
    histogram.record(values[0], attributes, _NO_SPAN)
    series = _find_series(histogram, attributes) if len(values) > 1 and is_known_version() else None
    if series is None:
        for value in values[1:]:
            histogram.record(value, attributes, _NO_SPAN)
        return
    ordered = sorted(values[1:])
    for aggregation in series:
        _add_to_buckets(aggregation, ordered)


def _add_to_buckets(aggregation: Any, ordered: list[float]) -> None:
    up_to = [0, *(bisect_right(ordered, bound) for bound in aggregation._boundaries), len(ordered)]
    with aggregation._lock:
        counts = aggregation._value or aggregation._get_empty_bucket_counts()
        added = (last - first for first, last in pairwise(up_to))
        aggregation._value = list(map(operator.add, counts, added))
        aggregation._sum += sum(ordered)
        if aggregation._record_min_max:
            aggregation._min = min(aggregation._min, ordered[0])
            aggregation._max = max(aggregation._max, ordered[-1])


def _find_series(histogram: Any, attributes: Attributes) -> list[Any] | None:
    """One plain bucket aggregation per reader and view, or None if it is any less simple."""
    found = []
    try:
        for storage in histogram._measurement_consumer._reader_storages.values():
            for match in storage._instrument_view_instrument_matches[histogram]:
                (series,) = (
                    aggregation
                    for aggregation in list(match._attributes_aggregation.values())
                    if aggregation._attributes == attributes
                )
                if type(series).__name__ != "_ExplicitBucketHistogramAggregation":
                    return None
                if getattr(match, "_reset_on_collect", False):
                    return None
                found.append(series)
    except (AttributeError, KeyError, ValueError):
        return None
    return found


def forget_points(instruments: Iterable[Any]) -> None:
    """After a fork: the SDK restarts its reader, which would export the parent's points again."""
    for instrument in instruments:
        real = getattr(instrument, "_real_instrument", None) or instrument
        consumer = getattr(real, "_measurement_consumer", None)
        for storage in getattr(consumer, "_reader_storages", {}).values():
            getattr(storage, "_instrument_view_instrument_matches", {}).pop(real, None)


def get_tracer(provider: Any, *args: Any, **kwargs: Any) -> Any:
    """`provider.get_tracer`, but with the warning filters left alone."""
    return quietly(type(provider).get_tracer)(provider, *args, **kwargs)


def quietly(get: Function) -> Function:
    """The SDK's `get_tracer` adds a filter on every call, to hide its own use of a deprecated class.

    Any change to the filters makes Python show each once-only warning again. This copy of the
    function sees globals of its own, so the job's calls of the SDK stay as they are.
    """
    names = getattr(get, "__globals__", {})
    deprecated = names.get("InstrumentationInfo")
    if names.get("filterwarnings") is not warnings.filterwarnings or deprecated is None:
        return get

    def make_info(*args: Any) -> Any:
        info = object.__new__(deprecated)
        inspect.unwrap(deprecated.__init__)(info, *args)
        return info

    quiet = {"filterwarnings": lambda *args, **kwargs: None, "InstrumentationInfo": make_info}
    return FunctionType(get.__code__, names | quiet, None, get.__defaults__, get.__closure__)


def wrap_shutdown_at_exit(provider: Any, around: Callable[[Function], object]) -> None:
    """If the provider is to shut down at exit, it will do so through `around`.

    The launcher's providers wait up to 30 s each for a sick collector, and take no other limit.
    """
    if handler := getattr(provider, "_atexit_handler", None):
        atexit.unregister(handler)
        provider._atexit_handler = atexit.register(lambda: around(provider.shutdown))


def tracer_with(tracer: Any, **parts: object) -> Any:
    """A copy of an SDK tracer with another `id_generator` or `sampler`. Others come back as is.

    Ranks must derive the same trace id, and `start_span` can't be given one.
    """
    if not all(hasattr(tracer, name) for name in parts):
        return tracer
    changed = copy.copy(tracer)
    vars(changed).update(parts)
    return changed


def sampler_of(tracer: Any) -> Any:
    return getattr(tracer, "sampler", None)


def has_meter_provider() -> bool:
    """Whether someone has set the global one. The API's stand-in has no public name."""
    return not type(metrics.get_meter_provider()).__name__.endswith("ProxyMeterProvider")


def lend_global_provider(
    signal: str, stand_in: Callable[[Any], Any], on_set: Callable[[Any, Any], object]
) -> Any:
    """Put `stand_in(provider)` in the global provider's place, and let the job set its own after all.

    The API takes only the first provider that is set, so a job's own would be ignored under `run`.
    `on_set` then gets the stand-in and the job's. Returns the provider that was there, or None.
    """
    module, name = (
        (trace, "_TRACER_PROVIDER")
        if signal == "traces"
        else (metrics._internal, "_METER_PROVIDER")
    )
    provider, done = getattr(module, name, None), getattr(module, f"{name}_SET_ONCE", None)
    if provider is None or done is None:
        return None
    lent = stand_in(provider)

    def do_once(set_provider: Callable[[], object]) -> bool:
        setattr(module, f"{name}_SET_ONCE", done)
        set_provider()
        on_set(lent, getattr(module, name))
        return True

    setattr(module, f"{name}_SET_ONCE", SimpleNamespace(do_once=do_once))
    setattr(module, name, lent)
    return provider


def preferences(exporter: object) -> tuple[Any, Any]:
    """A metric exporter's temporality and aggregation. None is the SDK's default."""
    temporality = getattr(exporter, "_preferred_temporality", None)
    return temporality, getattr(exporter, "_preferred_aggregation", None)


def event_limit(tracer: Any) -> int:
    limit = getattr(getattr(tracer, "_span_limits", None), "max_events", None)
    return 1 << 30 if limit is None else int(limit)


def keep_off_global_random(patches: Patches) -> None:
    """Retry jitter and exemplars draw from `random`, which would change the job's own draws."""
    source = random.SystemRandom()

    def redirect(module: Any) -> None:
        if getattr(module, "random", None) is random:
            patches.replace(module, "random", source)
        if getattr(module, "randrange", None) == random.randrange:
            patches.replace(module, "randrange", source.randrange)

    for name in (
        *_EXPORTER_MODULES,
        "opentelemetry.sdk.metrics._internal.exemplar.exemplar_reservoir",
    ):
        patches.when_imported(name, redirect)


def keep_grpc_out_of_forks(patches: Patches) -> None:
    """Sends every gRPC export through the fork gate, but not its sleeps between retries.

    Without it 6 of 2,469 forked children hung. With a silent collector, 40 of 146 did even where the
    fork waited, so a call must be cancelled, and the exporter has no public way to do that.
    """

    def make(original: Function) -> Function:
        def export(exporter: Any, *args: Any, **kwargs: Any) -> Any:
            backoff = getattr(exporter, "_shutdown_in_progress", None)
            if backoff is not None and "wait" not in vars(backoff):
                sleep = backoff.wait
                backoff.wait = lambda timeout=None: gate.allowing_forks(lambda: sleep(timeout))
            return gate.between_forks(
                lambda: original(exporter, *args, **kwargs), lambda: _cancel_grpc_call(exporter)
            )

        return export

    patches.when_imported(
        _GRPC_EXPORTER, lambda module: patches.wrap(module.OTLPExporterMixin, "_export", make)
    )


@guard.guarded
def _cancel_grpc_call(exporter: Any) -> None:
    """Closing a channel cancels its calls. The exporter then retries, on the new one."""
    channel = exporter._channel
    exporter._initialize_channel_and_stub()
    channel.close()


def quiet_exporters(patches: Patches, keep: logging.Filter) -> None:
    for name in _EXPORTER_MODULES:
        logger = logging.getLogger(name)
        logger.addFilter(keep)
        patches.on_undo(lambda logger=logger: logger.removeFilter(keep))  # type: ignore[misc]
