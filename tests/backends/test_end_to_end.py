"""Real jobs, through the stock launcher and exporters, into the real backends."""

import json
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
    verdicts,
)
from tests.support.stack import CONFIG, Stack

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
        started.endpoints = started.start_collector("collector.yaml", folder / "extra.yaml")
        started.start_prometheus(impatient={"> 180\n": "> 10\n", "for: 5m": "for: 1s"})
        yield started


def to(stack, protocol, name):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": stack.endpoints[protocol],
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_SERVICE_NAME": name,
        "OTEL_METRIC_EXPORT_INTERVAL": 1000,
        "run_id": name,
    }


@pytest.fixture(scope="module")
def jobs(stack, tmp_path_factory):
    for protocol in PROTOCOLS:
        job, name = Job(tmp_path_factory.mktemp("job")), protocol[:4]
        job.start(
            LAUNCHER,
            *torchrun(),
            JOBS / "ddp_job.py",
            "--fault",
            "data",
            "--delay",
            0.3,
            **to(stack, protocol, name),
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
    from torch_otel.report.load import jaeger, sources

    expected, url = [("straggler", [1], "data")], f"http://{stack.jaeger_ui}"
    eventually(lambda: (stack.folder / "collected.json").read_text().count('"rank.exit"') >= 4)
    for source in (url, stack.folder / "collected.json"):
        assert verdicts(source, "--run", "grpc") == expected
        assert "grpc" in report(source, "--run", "http")["other_runs"]
    assert report(f"{url}/trace/{stack.traces('grpc').named('step')[0].trace}")["run_id"] == "grpc"
    monkeypatch.setattr(jaeger, "PAGE", 5)  # so that Jaeger cuts its replies
    assert sources.load(url, "grpc").run.spans == len(stack.traces("grpc").spans)


def test_every_dashboard_query_returns_data(stack, jobs):
    dashboard = json.loads((CONFIG / "grafana" / "dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        expression = target["expr"].replace("$run", "grpc").replace("$__rate_interval", "10m")
        if "wait_counter" in expression and torch.__version__ < "2.13":
            continue  # it may be unable to list them
        assert eventually(lambda expression=expression: stack.query(expression), 10), expression
    assert stack.query("count by (pytorch_run_id) (pytorch_rank_info)")


def test_the_straggler_and_stall_rules_name_the_rank_and_host_of_a_real_job(stack, job):
    arguments = ["--fault", "forward", "--delay", 0.1, "--steps", 10_000, "--work", 0.02]
    with Job(job.folder / "slow") as slow:
        slow.start(
            LAUNCHER, *torchrun(), JOBS / "faulty_job.py", *arguments, **to(stack, "grpc", "slow")
        )
        job.start(
            LAUNCHER,
            *torchrun(),
            JOBS / "ddp_job.py",
            "--fault",
            "hang",
            **to(stack, "grpc", "stuck"),
        )
        for alert, run in (("TorchStraggler", "slow"), ("TorchJobStalled", "stuck")):
            firing = f'ALERTS{{alertname="{alert}",alertstate="firing",pytorch_run_id="{run}",pytorch_rank="1"}}'
            ((labels, _),) = eventually(lambda firing=firing: stack.query(firing), 120)
            assert labels["host_name"]
    assert stack.query('ALERTS{alertname="TorchJobStalled",pytorch_run_id!="stuck"}') == []


def test_a_lone_jaeger_takes_the_traces_and_the_log_stays_short(stack, job):
    settings = {
        **to(stack, "grpc", "lone"),
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{stack.jaeger_otlp}",
    }
    settings["OTEL_METRIC_EXPORT_INTERVAL"] = 100
    job.start(LAUNCHER, *torchrun(), JOBS / "ddp_job.py", "--fault", "data", **settings).wait()
    assert eventually(lambda: len(stack.traces("lone").named("step")) == 12)
    assert job.output.count("takes no metrics") == 2
    assert "UNIMPLEMENTED" not in job.output


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_run_writes_files_and_sends_too(stack, job, protocol):
    code, name = "import torch, torch_otel\nwith torch_otel.step(): pass", f"both-{protocol[:4]}"
    job.start(
        TORCH_OTEL, "run", "--", sys.executable, "-c", code, **to(stack, protocol, name)
    ).wait()
    assert (
        eventually(lambda: stack.traces(name).named("step"))[0].id == job.telemetry.one("step").id
    )


def test_doctor_sees_that_the_collector_accepts_data(stack):
    result = command("doctor", **to(stack, "http/protobuf", "doctor"))
    assert (result.returncode, result.stdout.count("accepts them")) == (0, 2)


def test_forked_loader_workers_survive_the_grpc_exporter_and_export_nothing(stack, job):
    settings = {**to(stack, "grpc", "workers"), "OTEL_METRIC_EXPORT_INTERVAL": 50, "trace_every": 1}
    job.start(LAUNCHER, sys.executable, JOBS / "epochs_job.py", **settings).wait()
    steps = 'pytorch_step_duration_seconds_count{pytorch_run_id="workers"}'
    assert eventually(lambda: [value for _, value in stack.query(steps)] == [200])


def test_watch_follows_a_job_through_jaeger(stack, job, tmp_path):
    settings = to(stack, "grpc", "watched") | {
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_BSP_SCHEDULE_DELAY": 500,
    }
    url = f"http://{stack.jaeger_ui}/search?service=watched"
    with Job(tmp_path / "watcher") as watcher:
        watcher.start(TORCH_OTEL, "watch", url)
        job.ranks(
            "compared_job.py", "--steps", 200, trace_first=0, trace_every=0, **settings
        ).wait()
        lines = watcher.wait().output.splitlines()
    assert any("running: ranks 0, 1" in line and "steps/s" in line for line in lines)
    assert "step 200, ended" in lines[-1]
