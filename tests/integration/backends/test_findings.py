"""Jobs on an injected clock, through the real Collector and `serve`, into Jaeger and Prometheus."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest
from opentelemetry.sdk.trace import ReadableSpan

from tests.support.launching import eventually, free_port, report
from tests.support.serving import Pair, Server, send, whole_run
from tests.support.stack import Stack, get

ALERTS = {
    "straggler": ("TorchJobSlow", "data", "node1"),
    "bursty": ("TorchJobSlow", "data", "node1"),
    "recovers": ("TorchJobSlow", "data", "node1"),
    "hang": ("TorchJobStuck", "not_arrived", "node1"),
    "input": ("TorchJobSlow", "input", None),
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    extra = {
        "exporters": {"file": {"path": str(folder / "logs.json")}},
        "service": {"pipelines": {"logs": {"exporters": ["debug", "file"]}}},
    }
    (folder / "extra.yaml").write_text(json.dumps(extra))
    with Stack(folder) as started:
        started.start_jaeger()
        started.start_collector("collector.yaml", folder / "extra.yaml")
        started.start_serve()
        started.start_prometheus()
        yield started


@pytest.fixture(scope="module")
def jobs(stack):
    jobs = {name: Pair(name, trace_every=101) for name in (*ALERTS, "healthy")}
    spans = whole_run("ended") + jobs["healthy"].train(300) + jobs["input"].train(100, everyone=0.2)
    spans += jobs["hang"].train(30) + jobs["hang"].hang()
    spans += jobs["bursty"].train(100, lambda step: 0.5 * (step % 5 == 0))
    for name in ("straggler", "recovers"):
        spans += jobs[name].train(100, lambda step: 0.1)
    send(stack.endpoints["http/protobuf"], spans)
    eventually(lambda: len(stack.query("ALERTS")) >= len(ALERTS))
    return jobs


def alerts(stack):
    return get(f"http://{stack.prometheus}/api/v1/alerts")["data"]["alerts"]


def findings(stack, run):
    spans = stack.traces("train").spans
    return [s for s in spans if s.name.startswith("finding: ") and s["run.id"] == run]


def test_each_fault_has_one_alert_and_a_healthy_job_none(stack, jobs):
    keys = "pytorch_run_id", "alertname", "pytorch_finding_cause", "host_name"
    fired = [tuple(map(alert["labels"].get, keys)) for alert in alerts(stack)]
    assert sorted(fired) == sorted((run, *labels) for run, labels in ALERTS.items())


def test_an_alert_links_to_its_finding_which_links_to_steps_that_show_it(stack, jobs):
    (said,) = (a["annotations"] for a in alerts(stack) if a["labels"]["pytorch_run_id"] == "bursty")
    assert said["summary"] == "Run bursty has a straggler (data) on node1."
    search = {key: value for key, (value,) in parse_qs(urlsplit(said["link"]).query).items()}
    url = f"http://{stack.jaeger_ui}/api/traces"  # the UI passes its own query on to this
    (trace,) = eventually(lambda: get(url, **search)["data"])
    (span,) = findings(stack, "bursty")
    assert (trace["traceID"], span["finding.state"], span["finding.hosts"]) == (
        span.trace,
        "open",
        ["node1"],
    )
    assert span.error == span["finding.summary"]
    assert "data loader" in span["finding.advice"]
    lanes = {s.id for s in stack.traces("train").named("rank 1") if s["run.id"] == "bursty"}
    assert lanes >= {each["spanID"] for each in trace["spans"][0]["references"]} != set()


def test_a_finding_is_a_log_event_and_a_run_has_gauges(stack, jobs):
    eventually(lambda: (stack.folder / "logs.json").read_text().count('"pytorch.finding"') >= 5)
    ((_, cost),) = stack.query('pytorch_finding_cost_ratio{pytorch_run_id="straggler"}')
    assert cost == pytest.approx(0.5, abs=0.05)
    wasted = 'pytorch_run_wasted_seconds_total{pytorch_run_id="hang",pytorch_budget_part="stalled"}'
    assert stack.query(wasted)[0][1] >= 2 * 10
    assert stack.query('pytorch_run_goodput_ratio{pytorch_run_id="healthy"}')[0][1] > 0.9


def test_a_healthy_30_s_job_has_few_traces_but_its_steps(stack, jobs):
    spans = [span for span in stack.traces("train").spans if span["run.id"] == "healthy"]
    steps = {span.trace for span in spans if span.name == "step"}
    assert 0 < len({span.trace for span in spans} - steps) <= 8


def test_an_alert_resolves_when_the_rank_recovers(stack, jobs):
    send(stack.endpoints["http/protobuf"], jobs["recovers"].train(200))
    eventually(lambda: not stack.query('ALERTS{pytorch_run_id="recovers"}'))
    eventually(lambda: len(findings(stack, "recovers")) == 2)
    opened, closed = sorted(findings(stack, "recovers"), key=lambda span: span.start)
    assert (closed["finding.state"], closed.trace) == ("closed", opened.trace)


def test_a_batch_over_what_grpc_takes_reaches_jaeger_whole(stack):
    (model, *_) = Pair("large").end()
    spans = [
        ReadableSpan(
            "large",
            type(model.context)(number, number, False),
            resource=model.resource,
            attributes={"pytorch.run.id": "large", "pytorch.rank": 0, "text": "x" * 21_000},
            start_time=model.start_time,
            end_time=model.end_time,
        )
        for number in range(1, 301)
    ]
    send(stack.endpoints["http/protobuf"], spans)
    assert eventually(lambda: len(stack.traces("train").named("large")) == 300)


def test_the_load_balancer_sends_all_of_a_run_to_one_of_two_instances(tmp_path):
    ports, runs = [free_port(), free_port()], [f"run{number}" for number in range(32)]
    with Stack(tmp_path) as stack:
        servers = [
            stack.enter_context(
                Server(tmp_path / str(port), "--grpc-port", port, TORCH_OTEL_SERVE_TOKEN="open")
            )
            for port in ports
        ]
        url = stack.start_collector(
            "collector.yaml",
            "scale/balanced.yaml",
            SERVE_INSTANCES=json.dumps([f"127.0.0.1:{port}" for port in ports]),
            TORCH_OTEL_SERVE_TOKEN="open",
        )["http/protobuf"]
        spans = [span for run in runs for span in whole_run(run, steps=10)]
        for rank in (0, 1):
            send(url, [span for span in spans if span.attributes["pytorch.rank"] == rank])

        def ended():
            listed = (server.runs(Authorization="Bearer open") for server in servers)
            return [[name for name in each if each[name]["state"] == "ended"] for each in listed]

        eventually(lambda: sum(map(len, ended())) == len(runs))
        held = [[path.name for path in server.out.glob("run*")] for server in servers]
    assert all(held)
    assert sorted(held[0] + held[1]) == sorted(runs)
    assert report(servers[0].out / held[0][0])["coverage"]["steps"] == 10
