import random
import subprocess
import sys

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View

from torch_otel.capture import guard, memory
from torch_otel.model import names, ranks
from torch_otel.model.identity import Identity
from torch_otel.process import figures, meters, sdk_internals


@given(st.sets(st.integers(0, 60)))
def test_ranks_survive_packing(numbers):
    assert sorted(ranks.unpack(ranks.pack(numbers))) == sorted(numbers)


def test_regular_groups_pack_small():
    assert (ranks.pack(range(16384)), ranks.pack(range(3, 16384, 8))) == ("0-16383", "3-16379:8")


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9))),
    st.integers(0, 20),
    st.integers(20, 50),
)
def test_overlap_counts_each_moment_once(pieces, start, end):
    covered = {moment for first, length in pieces for moment in range(first, first + length)}
    merged = figures.union([(first, first + length) for first, length in pieces])
    assert figures.overlap(merged, start, end) == len(covered & set(range(start, end)))


def test_ranks_agree_on_an_id_and_a_restart_on_the_same_store_gets_another():
    store, attempts = dist.HashStore(), []
    for size in (4, 4, 2, 4):
        world = [Identity(f"{random.random()}", rank=rank, world_size=size) for rank in range(size)]
        for identity in random.Random(size).sample(world, size):
            identity.agree(store)
        (agreed,) = {identity.attempt_id for identity in world}
        attempts.append(agreed)
    assert len(set(attempts)) == 4


def test_traffic_to_the_store_does_not_grow_with_the_world():
    class Counting:
        def __init__(self):
            self.store, self.calls = dist.HashStore(), 0

        def __getattr__(self, name):
            self.calls += 1
            return getattr(self.store, name)

    for size in (8, 16384):
        Identity("a", rank=size - 1, world_size=size).agree(store := Counting())
        assert store.calls == 2


@pytest.mark.parametrize(
    "view",
    [None, {"attribute_keys": {"a"}}, {"aggregation": ExponentialBucketHistogramAggregation()}],
    ids=["plain", "filtered", "exponential"],
)
def test_recording_many_points_equals_recording_each(view):
    readers = [InMemoryMetricReader(), InMemoryMetricReader()]
    views = [View(instrument_name="*", **view)] if view else []
    meter = MeterProvider(readers, views=views, shutdown_on_exit=False).get_meter("test")
    each, many, labels = (
        meter.create_histogram("each"),
        meter.create_histogram("many"),
        {"a": 1, "b": "x"},
    )
    values = [float(index**2) for index in range(1, 100)]
    for value in values:
        each.record(value, labels)
    sdk_internals.record_many(many, values, labels)
    assert (sdk_internals._find_series(many, labels) is not None) == (view is None)
    for reader in readers:
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        first, second = (vars(metric.data.data_points[0]) for metric in metrics)
        for field in ("count", "sum", "min", "max", "bucket_counts", "positive"):
            assert first.get(field) == second.get(field)


def test_durations_far_apart_land_in_different_buckets():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    for metric in (names.COLLECTIVE_DURATION, names.STEP_DURATION, names.PHASE_DURATION):
        meters.of(provider).record(metric, [1e-4, 1e-2, 1, 60], {})
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert [max(metric.data.data_points[0].bucket_counts) for metric in found] == [1, 1, 1]


def test_the_guard_logs_once_and_switches_off_what_keeps_failing(caplog):
    calls = []

    @guard.guarded
    def broken():
        calls.append(1)
        raise ValueError

    guard.reset()
    assert [broken() for _ in range(20)] == [None] * 20
    assert (len(calls), len(caplog.records)) == (guard.FAULTS_IN_A_ROW, 1)
    with pytest.raises(SystemExit):
        guard.guarded(lambda: sys.exit())()
    guard.reset()


def test_the_containers_limit_is_that_of_the_nearest_cgroup_that_has_one(tmp_path):
    (tmp_path / "job" / "task").mkdir(parents=True)
    (tmp_path / "job" / "task" / "memory.max").write_text("max\n")
    (tmp_path / "job" / "memory.max").write_text("1000\n")
    (tmp_path / "membership").write_text("0::/job/task\n")
    assert (
        memory.cgroup_files(tmp_path, tmp_path / "membership")[1] == tmp_path / "job" / "memory.max"
    )


def test_the_core_never_imports_torch_and_the_report_shares_only_names():
    code = (
        "import importlib, pkgutil, sys, torch_otel, torch_otel.report.page\n"
        "assert 'torch_otel.capture.recorder' not in sys.modules\n"
        "for module in pkgutil.walk_packages(torch_otel.__path__, 'torch_otel.'):\n"
        "    module.name.endswith('__main__') or importlib.import_module(module.name)\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
