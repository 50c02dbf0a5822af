import io
import pickle
import re

import pytest
import torch
from opentelemetry.sdk.trace import SpanLimits
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.proposers import UniformProposer
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.stats import EmbeddingStats
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType, ShardEstimator
from torchrec.distributed.types import PipelineType

GIB = 2**30
SHARDERS = [EmbeddingBagCollectionSharder()]


def model(tables=4, rows=2_000_000, device="meta"):
    configs = [
        EmbeddingBagConfig(
            name=f"t{i}", num_embeddings=rows * (i + 1), embedding_dim=64, feature_names=[f"f{i}"]
        )
        for i in range(tables)
    ]
    sparse = EmbeddingBagCollection(tables=configs, device=torch.device(device))
    return torch.nn.ModuleDict(
        {"sparse": sparse, "dense": torch.nn.Linear(4096, 4096, device="meta")}
    )


def topology(**options):
    return Topology(world_size=2, compute_device="cuda", **options)


def planner(kind=EmbeddingShardingPlanner, **options):
    return kind(**{"topology": topology(), "batch_size": 512} | options)


def pinned(tables, sharding="table_wise"):
    return {
        f"t{i}": ParameterConstraints(
            sharding_types=[sharding], compute_kernels=["fused"], pooling_factors=[i % 4 + 1.0]
        )
        for i in range(tables)
    }


def tables(span):
    return [
        {k.rpartition(".")[2]: v for k, v in e.items()}
        for name, e in span.events
        if name == "torchrec.table"
    ]


def test_a_plan_has_its_inputs_and_result_and_is_exported_at_once(record):
    recording, made = record(), planner(constraints=pinned(4))
    plan = made.plan(model(), SHARDERS)
    telemetry = recording.exported()
    span = telemetry.one("torchrec.plan")
    assert (span["plan.world_size"], span["plan.batch_size"], span["plan.compute_device"]) == (
        2,
        512,
        "cuda",
    )
    assert span["plan.hbm.capacity"] == [device.storage.hbm for device in topology().devices]
    assert span["plan.sharders"] == ["EmbeddingBagCollectionSharder"]
    assert "table_wise" in span["plan.constraints"][0]
    assert span["plan.reservation.class"] == "HeuristicalStorageReservation"
    assert span["plan.proposals"] == made._num_proposals
    assert 0 < span["plan.enumerate.duration"] + span["plan.partition.duration"] < span.seconds
    assert span["plan.cost.imbalance"] >= 1
    assert [table["name"] for table in tables(span)] == ["t3", "t2", "t1", "t0"]
    for table in tables(span):
        placed = plan.plan["sparse"][table["name"]]
        assert (table["sharding_type"], table["compute_kernel"], table["ranks"]) == (
            "table_wise",
            "fused",
            placed.ranks,
        )
        assert (
            table["weights"] + table["overhead"]
            == table["hbm"]
            > table["size"]
            == table["rows"] * 256
        )
    assert max(p.value for p in telemetry.metric("torchrec.plan.memory")) == max(
        span["plan.hbm.per_rank"]
    )
    assert telemetry.count("torchrec.plan.duration") == 1


def test_memory_per_rank_equals_torchrecs_statistics_table(record):
    recording, stats = record(), EmbeddingStats()
    planner(stats=stats, constraints=pinned(3)).plan(model(3), SHARDERS)
    rows = re.findall(r"#\s+\d\s+([\d.]+) \(\d+%\)\s+([\d.]+) \(", "\n".join(stats._stats_table))
    span = recording.finish().one("torchrec.plan")
    for column, tier in enumerate(("hbm", "ddr")):
        ours = [size / GIB for size in span[f"plan.{tier}.per_rank"]]
        assert ours == pytest.approx([float(row[column]) for row in rows], abs=0.00051)
    assert span["plan.reservation.dense.hbm"] > 0.1 * GIB


def test_the_fingerprint_tells_plans_apart_and_a_subclass_gives_one_span(record):
    recording = record()

    class Mine(EmbeddingShardingPlanner):
        def plan(self, module, sharders):
            return super().plan(module, sharders)

    for kind, sharding in (
        (EmbeddingShardingPlanner, "table_wise"),
        (Mine, "table_wise"),
        (Mine, "row_wise"),
    ):
        planner(kind, constraints=pinned(4, sharding)).plan(model(), SHARDERS)
    first, same, other = (
        span["plan.fingerprint"] for span in recording.finish().named("torchrec.plan")
    )
    assert first == same != other


@pytest.mark.parametrize(("count", "limit", "kept"), [(1000, 128, 100), (20, 5, 5)])
def test_a_large_plan_keeps_the_largest_tables_and_says_so(record, count, limit, kept):
    recording = record({"span_limits": SpanLimits(max_events=limit)})
    planner(constraints=pinned(count), proposer=UniformProposer()).plan(
        model(count, rows=10), SHARDERS
    )
    span = recording.finish().one("torchrec.plan")
    assert [table["name"] for table in tables(span)] == [f"t{count - 1 - i}" for i in range(kept)]
    assert (span["plan.tables"], span["plan.tables_omitted"]) == (count, count - kept)
    assert len(span.attributes) < 100
    assert len(span["plan.constraints"]) <= 32


def test_a_cut_by_the_sdks_limits_is_counted(record):
    recording = record({"span_limits": SpanLimits(max_span_attributes=20)})
    planner().plan(model(), SHARDERS)
    assert recording.finish().total("torch_otel.dropped", kind="attributes") > 10


class Refusing(GreedyPerfPartitioner):
    def partition(self, proposal, storage_constraint):
        raise PlannerError("no room here", PlannerErrorType.PARTITION)


class Broken(HeuristicalStorageReservation):
    def reserve(self, **arguments):
        raise ZeroDivisionError("in the reservation")


FAILURES = {
    "storage": (
        "insufficient_storage",
        lambda: {"topology": topology(hbm_cap=GIB, ddr_cap=GIB, ssd_cap=0)},
    ),
    "constraints": (
        "strict_constraints",
        lambda: {"topology": topology(hbm_cap=4 * GIB), "constraints": pinned(1)},
    ),
    "partition": ("strict_constraints", lambda: {"partitioner": Refusing()}),
    "reservation": ("ZeroDivisionError", lambda: {"storage_reservation": Broken(0.1)}),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failed_plan_says_why_and_raises_the_same(record, name):
    def attempt():
        subject = model(1, rows=16_000_000) if name == "constraints" else model()
        with pytest.raises((PlannerError, ZeroDivisionError)) as caught:
            planner(**{"constraints": pinned(4)} | options()).plan(subject, SHARDERS)
        return caught.type, str(caught.value)

    error_type, options = FAILURES[name]
    bare, recording = attempt(), record()
    assert attempt() == bare
    telemetry = recording.exported()
    span = telemetry.one("torchrec.plan")
    assert span["plan.error_type"] == error_type
    assert (span["plan.hbm.required"] > span["plan.hbm.available"]) == (name == "storage")
    assert span["plan.hbm.required"] >= sum(table["size"] for table in tables(span)) > 0
    assert (span.get("plan.partition_error") == "no room here") == (name == "partition")
    assert telemetry.count("torchrec.plan.duration", type=span["error.type"]) == 1


def test_a_failure_shows_nothing_of_an_earlier_plan(record):
    recording, made = record(), planner(constraints=pinned(4))
    made.plan(model(), SHARDERS)
    with pytest.raises(PlannerError):
        made.plan(model(1, rows=10**10), SHARDERS)
    span = recording.finish().named("torchrec.plan")[1]
    assert (span.get("plan.fingerprint"), span.get("plan.hbm.per_rank")) == (None, None)
    assert [(table["rows"], table.get("ranks")) for table in tables(span)] == [(10**10, None)]


def test_each_estimator_run_has_one_span(record):
    recording = record()

    class Mine(ShardEstimator):
        def __init__(self):
            pass

        def estimate(self, sharding_options, *args, **kwargs):
            pass

    hardware, constraints = topology(inter_host_bw=12.5e6), pinned(4)
    sharders = [EmbeddingBagCollectionSharder(fused_params={"cache_load_factor": 0.3})]
    estimators = [
        EmbeddingPerfEstimator(hardware, constraints),
        EmbeddingStorageEstimator(hardware, constraints, PipelineType.TRAIN_SPARSE_DIST),
        Mine(),
    ]
    enumerator = EmbeddingEnumerator(hardware, 512, constraints, estimators)
    planner(topology=hardware, enumerator=enumerator).plan(model(), sharders)
    telemetry = recording.finish()
    cost, storage, mine = telemetry.children(telemetry.one("torchrec.plan"))
    assert [s["estimate.class"] for s in (cost, storage, mine)] == [
        type(e).__name__ for e in estimators
    ]
    assert cost["estimate.bandwidth.inter_host"] == mine["estimate.bandwidth.inter_host"] == 12.5e9
    assert cost["estimate.bandwidth.hbm"] == hardware.hbm_mem_bw * 1000
    assert 0 < cost["estimate.cost.min"] < cost["estimate.cost.max"] < 1
    assert (storage["estimate.pipeline_type"], storage["estimate.options"]) == (
        "train_sparse_dist",
        4,
    )
    assert (storage["estimate.pooling_factor.max"], storage["estimate.caching_ratio.min"]) == (
        4,
        0.3,
    )
    assert storage["estimate.hbm.max"] > 8_000_000 * 256


def test_a_missing_private_attribute_costs_that_attribute_only(record):
    class Renamed(EmbeddingShardingPlanner):
        @property
        def _batch_size(self):
            import sys

            if "opentelemetry" in sys._getframe(1).f_globals["__name__"]:
                raise AttributeError("_batch_size")
            return 512

        @_batch_size.setter
        def _batch_size(self, value):
            pass

    recording = record()
    for kind in (EmbeddingShardingPlanner, Renamed):
        planner(kind).plan(model(), SHARDERS)
    whole, reduced = recording.finish().named("torchrec.plan")
    assert whole.attributes.keys() - reduced.attributes.keys() == {"torchrec.plan.batch_size"}


def test_tracing_scripting_pickling_and_packaging_are_as_without_us(record):
    from torch.package import PackageExporter, PackageImporter
    from torchrec.fx import symbolic_trace

    def exercise():
        torch.manual_seed(0)
        sparse = model(2, rows=4, device="cpu")["sparse"]
        features = KeyedJaggedTensor(
            ["f0", "f1"], torch.tensor([1, 2]), lengths=torch.tensor([1, 1])
        )
        traced, buffer = symbolic_trace(sparse), io.BytesIO()
        with PackageExporter(buffer) as exporter:
            exporter.extern(["torch.**", "torchrec.**", "fbgemm_gpu.**"])
            exporter.save_pickle("model", "model.pkl", sparse)
            dependencies = sorted(exporter.dependency_graph.nodes)
        buffer.seek(0)
        packaged = PackageImporter(buffer).load_pickle("model", "model.pkl")
        outputs = [
            each(features).values().tolist() for each in (torch.jit.script(traced), packaged)
        ]
        made = planner()
        return (
            traced.code,
            outputs,
            dependencies,
            pickle.dumps(made.plan(model(), SHARDERS)),
            sorted(vars(made)),
        )

    bare = exercise()
    record()
    assert exercise() == bare
