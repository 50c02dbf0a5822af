"""An unmodified DDP job, under the stock launcher and torchrun."""

import json
import re

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.launching import Job

DELAY = 0.2


@pytest.fixture(scope="module")
def slow_data(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("data"))
    return job.launch(
        "ddp_job.py", "--fault", "data", "--delay", DELAY, forked=False, OTEL_SERVICE_NAME="main"
    ).wait()


def test_the_digest_is_as_without_us(slow_data, job):
    assert job.ranks("ddp_job.py", launcher=False).wait().digests == slow_data.digests


def test_the_digest_is_the_same_with_loader_workers_which_export_nothing(job, tmp_path):
    bare = Job(tmp_path / "bare").ranks("ddp_job.py", "--workers", 2, launcher=False).wait()
    job.launch("ddp_job.py", "--workers", 2, OTEL_METRIC_EXPORT_INTERVAL=50).wait()
    assert job.digests == bare.digests
    assert len({point.process for point in job.telemetry.points}) == 2
    assert job.telemetry.total("pytorch.step.items") == 2 * 12 * 8


def test_each_step_is_one_trace_with_every_rank(slow_data):
    telemetry = slow_data.telemetry
    telemetry.assert_whole()
    roots = telemetry.named("step")
    assert [root["step.number"] for root in roots] == list(range(12))
    assert len({root.trace for root in roots}) == 12
    for root in roots:
        lanes = telemetry.children(root)
        assert sorted(lane.name for lane in lanes) == ["rank 0", "rank 1"]
        for lane in lanes:
            phases = telemetry.children(lane)
            assert [phase.name for phase in phases] == ["data", "forward", "backward", "optimizer"]
            assert [call.name for call in telemetry.children(phases[2])] == ["all_reduce"]
            assert (lane["world_size"], lane["local_rank"]) == (2, lane["rank"])
            assert lane["host.name"]


def test_set_up_and_teardown_have_traces_of_their_own(slow_data):
    telemetry = slow_data.telemetry
    assert {telemetry.root(span).name for span in telemetry.named("ddp.init")} == {"setup"}
    assert {telemetry.root(span).name for span in telemetry.named("barrier")} == {"interval"}


def test_the_delay_is_inside_rank_ones_data_phase(slow_data):
    assert min(span.seconds for span in slow_data.telemetry.named("data", rank=1)) >= DELAY
    for lane in slow_data.telemetry.steps():
        assert (
            0 < lane["step.communication.exposed.duration"] <= lane["step.communication.duration"]
        )


def test_everything_carries_the_run_and_rank(slow_data):
    (folder,) = slow_data.out.iterdir()
    everything = [*slow_data.telemetry.spans, *slow_data.telemetry.points]
    identities = {
        (each.attributes["pytorch.run.id"], each.attributes["pytorch.rank"]) for each in everything
    }
    assert identities == {(folder.name, 0), (folder.name, 1)}
    assert re.findall("torch-otel: .*", slow_data.output) == [
        f"torch-otel: telemetry goes to {folder} (service main, run {folder.name})"
    ]


def test_files_are_standard_otlp_json_with_a_set_per_rank(slow_data):
    paths = list(slow_data.out.glob("*/*.jsonl"))
    kinds = {
        (path.name.partition(".")[0], path.name.split(".")[3]) for path in slow_data.out.glob("*/*")
    }
    assert kinds == {(f"rank{n}", kind) for n in (0, 1) for kind in ("traces", "steps", "metrics")}
    for path in paths:
        message = (
            ExportTraceServiceRequest if ".traces." in path.name else ExportMetricsServiceRequest
        )
        for line in path.read_text().splitlines():
            assert ParseDict(json.loads(line), message()).ByteSize()
    assert all(
        re.fullmatch("[0-9a-f]{32} [0-9a-f]{16}", f"{s.trace} {s.id}")
        for s in slow_data.telemetry.spans
    )


def test_a_ddp_rank_stays_within_300_prometheus_series(slow_data):
    points = [
        point for point in slow_data.telemetry.points if point.attributes["pytorch.rank"] == 0
    ]
    assert 100 < sum(len(point.buckets) + 2 if point.buckets else 1 for point in points) <= 300


def test_two_launches_never_mix_even_under_one_run_id(slow_data, job):
    run_id = slow_data.telemetry.spans[0]["run.id"]
    second = job.launch("ddp_job.py", run_id=run_id, trace_ranks=1, trace_first=2).wait().telemetry
    assert not {span.trace for span in second.spans} & {
        span.trace for span in slow_data.telemetry.spans
    }
    assert second.spans[0]["attempt.id"] != run_id

    second.assert_whole()  # and with one rank to a trace, a step is two traces that link to each other
    first, other = second.named("step", step=1)
    assert (first.links, other.links) == ([(other.trace, other.id)], [(first.trace, first.id)])
