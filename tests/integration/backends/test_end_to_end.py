"""Real jobs, through the stock launcher and exporters, into the real backends."""

import json
import socket
import sys

import pytest
import torch

from tests.support.launching import (
    JOBS,
    LAUNCHER,
    TORCH_OTEL,
    Job,
    command,
    eventually,
    report,
    torchrun,
)
from tests.support.stack import CONFIG, Stack, get

PROTOCOLS = ["grpc", "http/protobuf"]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    extra = {
        "exporters": {"file": {"path": str(folder / "collected.json")}},
        "service": {"pipelines": {"traces/file": {"receivers": ["otlp"], "exporters": ["file"]}}},
    }
    (folder / "extra.yaml").write_text(json.dumps(extra))
    with Stack(folder) as started:
        started.start_jaeger()
        started.start_collector("collector.yaml", folder / "extra.yaml")
        started.start_serve()
        started.start_prometheus()
        yield started


@pytest.fixture(scope="module")
def jobs(stack, tmp_path_factory):
    for protocol in PROTOCOLS:
        job, name = Job(tmp_path_factory.mktemp("job")), protocol[:4]
        job.start(
            LAUNCHER,
            *torchrun(),
            JOBS / "ddp_job.py",
            *("--fault", "data", "--delay", 0.3) * (name == "grpc"),  # a rate needs two samples
            **stack.settings(protocol, name),
        )
        assert "Failed to export" not in job.wait().output
        eventually(lambda name=name: len(stack.traces(name).named("rank.exit")) == 2)


@pytest.mark.parametrize("name", ["grpc", "http"])
def test_jaeger_has_each_step_with_both_ranks_and_prometheus_the_histogram(stack, jobs, name):
    telemetry = stack.traces(name)
    telemetry.assert_whole()
    assert [len(telemetry.children(root)) for root in telemetry.named("step")] == [2] * 12
    assert len(telemetry.named("all_reduce")) == 24
    labels = f'pytorch_run_id="{name}",pytorch_collective_operation="all_reduce",le="+Inf"'
    expression = f"pytorch_collective_duration_seconds_bucket{{{labels}}}"
    assert eventually(lambda: [value for _, value in stack.query(expression)] == [12, 12])
    ((_, series),) = stack.query(f'count({{pytorch_run_id="{name}",pytorch_rank="0"}})')
    assert series <= 300


def test_the_report_reads_jaeger_and_the_collectors_file(stack, jobs, monkeypatch):
    from torch_otel.report.sources import jaeger, reader

    url, file = f"http://{stack.jaeger_ui}", stack.folder / "collected.json"
    eventually(lambda: (stack.folder / "collected.json").read_text().count('"rank.exit"') >= 4)
    same = "verdict", "findings", "steps", "spans", "ranks"
    from_jaeger, from_the_file = (report(source, "--run", "grpc") for source in (url, file))
    assert [from_jaeger[key] for key in same] == [from_the_file[key] for key in same]
    assert from_jaeger["steps"] == 12
    for source in (url, file):
        assert "grpc" in report(source, "--run", "http")["other_runs"]
    assert report(f"{url}/trace/{stack.traces('grpc').named('step')[0].trace}")["run_id"] == "grpc"
    monkeypatch.setattr(jaeger, "PAGE", 5)  # so that Jaeger cuts its replies
    assert reader.load(url, "grpc").run.spans == len(stack.traces("grpc").of_ranks)


def test_every_dashboard_query_returns_data(stack, jobs):
    dashboard = json.loads((CONFIG / "grafana" / "dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        # Grafana makes it at least four of the target's intervals, which must hold two exports.
        window = f"{4 * int(target.get('interval', '0m').removesuffix('m'))}m"
        expression = target["expr"].replace("$run", "grpc").replace("$__rate_interval", window)
        if "wait_counter" in expression and torch.__version__ < "2.13":
            continue  # it may be unable to list them
        assert eventually(lambda expression=expression: stack.query(expression)), expression
    assert stack.query("count by (pytorch_run_id) (pytorch_rank_info)")


def test_the_step_histogram_has_exemplars_that_jaeger_knows(stack, jobs):
    query = 'pytorch_step_duration_seconds_bucket{pytorch_run_id="grpc"}'
    url = f"http://{stack.prometheus}/api/v1/query_exemplars"
    found = eventually(lambda: get(url, query=query, start=0)["data"])
    traces = {each["labels"]["trace_id"] for series in found for each in series["exemplars"]}
    assert traces <= {span.trace for span in stack.traces("grpc").named("step")}


def test_a_real_hang_is_one_finding_and_one_alert_where_both_run_and_serve_judge_it(stack, job):
    words = TORCH_OTEL, "run", "--", *torchrun(), JOBS / "ddp_job.py", "--fault", "hang"
    job.start(*words, stall_timeout=3, **stack.settings("grpc", "stuck"))
    firing = 'ALERTS{alertname="TorchJobStuck",pytorch_run_id="stuck",pytorch_finding_cause="not_arrived"}'
    assert eventually(lambda: stack.query(firing))[0][0]["host_name"] == socket.gethostname()
    eventually(lambda: "hang-5" in [each["id"] for each in stack.server.hooked])

    def opened():
        spans = stack.traces("stuck").named("finding: hang")
        return [span for span in spans if span["finding.id"] == "hang-5"]

    assert [span["finding.ranks"] for span in eventually(opened)] == ["1"]


def test_a_lone_jaeger_takes_the_traces_and_the_log_stays_short(stack, job):
    settings = {
        **stack.settings("grpc", "lone"),
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{stack.jaeger_otlp}",
    }
    settings["OTEL_METRIC_EXPORT_INTERVAL"] = 100
    exporters = dict.fromkeys(("OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"), "otlp")
    job.ranks("ddp_job.py", "--fault", "data", forked=False, **settings, **exporters).wait()
    assert eventually(lambda: len(stack.traces("lone").named("step")) == 12)
    assert job.output.count("takes no metrics") == 2
    assert "UNIMPLEMENTED" not in job.output


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_run_writes_files_and_sends_too(stack, job, protocol):
    code, name = "import torch, torch_otel\nwith torch_otel.step(): pass", f"both-{protocol[:4]}"
    job.start(
        TORCH_OTEL, "run", "--", sys.executable, "-c", code, **stack.settings(protocol, name)
    ).wait()
    assert (
        eventually(lambda: stack.traces(name).named("step"))[0].id == job.telemetry.one("step").id
    )


def test_doctor_sees_that_the_collector_accepts_data(stack):
    result = command("doctor", **stack.settings("http/protobuf", "doctor"))
    assert (result.returncode, result.stdout.count("accepts them")) == (0, 2)


def test_forked_loader_workers_survive_the_grpc_exporter_and_export_nothing(stack, job):
    settings = {
        **stack.settings("grpc", "workers"),
        "OTEL_METRIC_EXPORT_INTERVAL": 50,
        "trace_every": 1,
    }
    job.start(LAUNCHER, sys.executable, JOBS / "epochs_job.py", **settings).wait()
    steps = 'pytorch_step_duration_seconds_count{pytorch_run_id="workers"}'
    assert eventually(lambda: [value for _, value in stack.query(steps)] == [200])


def test_watch_follows_a_job_through_jaeger(stack, job, tmp_path):
    settings = stack.settings("grpc", "watched") | {
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_BSP_SCHEDULE_DELAY": 500,
    }
    url = f"http://{stack.jaeger_ui}/search?service=watched"
    with Job(tmp_path / "watcher") as watcher:
        watcher.start(TORCH_OTEL, "watch", url)
        words = "--steps", 30, "--pause-at", 20
        job.ranks("compared_job.py", *words, trace_first=0, trace_every=0, **settings)
        eventually(lambda: "running: ranks 0, 1" in watcher.output)
        (job.folder / "go-on-20").touch()
        job.wait()
        lines = watcher.wait().output.splitlines()
    assert "step 30, ended" in lines[-1]
