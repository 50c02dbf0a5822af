"""Backends that cut attributes short, or replies."""

import http.server
import json
import shutil
import threading
from datetime import datetime
from urllib.parse import parse_qs, urlsplit

import pytest
from opentelemetry.sdk.trace import SpanProcessor

import torch_otel
from tests.support.launching import report
from tests.support.recorded import FIXTURES
from tests.support.rig import Rig
from torch_otel.export import otlp_json
from torch_otel.report.sources import jaeger


class Sending(Rig, SpanProcessor):
    """A rank whose spans are kept as a backend would get them."""

    def __init__(self, rank):
        super().__init__(rank=rank, trace_first=2)
        self.sent = []
        self.writer.provider.add_span_processor(self)
        self.make("main")
        for step in range(600):
            self.spend(0.02 * rank + step % 7 * 1e-4).train(
                waiting=0.02 * (1 - rank) + step % 5 * 1e-4
            )
            if step % 50 == 0:
                self.turn()
        self.finish().writer.read_clock()
        for planned in self.processor.traces.outbox:
            self.writer.write(planned)

    def on_end(self, span):
        self.sent.append(span)


@pytest.fixture(scope="module")
def request_():
    return otlp_json.encode_spans([span for rank in (0, 1) for span in Sending(rank).sent])


def cut(node, most):
    if isinstance(node, dict):
        return {k: v[:most] if k == "stringValue" else cut(v, most) for k, v in node.items()}
    return [cut(each, most) for each in node] if isinstance(node, list) else node


def test_rows_on_spans_survive_a_cut_at_2048_bytes_and_a_shorter_one_is_told(request_, tmp_path):
    def after(most):
        (tmp_path / "spans.json").write_text(json.dumps(cut(request_, most)))
        return report(tmp_path / "spans.json")

    assert after(2048) == after(10**6)
    assert (after(2048)["findings"][0]["spells"], after(2048)["coverage"]["steps"]) == (
        [[1, 599]],
        600,
    )
    assert "cut pytorch.steps.blocks" in str(after(1000)["notes"])
    assert after(1000)["coverage"]["missing"]


def test_a_hang_is_still_found_in_cut_text_and_no_wrong_line_is_named(tmp_path):
    for path in shutil.copytree(FIXTURES / "format-1" / "hang", tmp_path / "run").rglob(
        "*.traces.*"
    ):
        path.write_text(
            "".join(
                json.dumps(cut(json.loads(x), 130)) + "\n" for x in path.read_text().splitlines()
            )
        )
    found, (whole,) = report(tmp_path / "run"), report(FIXTURES / "format-1" / "hang")["findings"]
    assert (found["findings"][0]["ranks"], found["findings"][0]["where"]) == (whole["ranks"], None)
    assert "code.stacktrace" in str(found["notes"])


def test_a_short_reply_from_jaeger_is_not_taken_for_the_last(request_, monkeypatch):
    """As on Cassandra, which reads three index rows for each trace asked for, newest first."""
    spans = [s for each in request_["resourceSpans"] for s in each["scopeSpans"][0]["spans"]]
    monkeypatch.setattr(jaeger, "PAGE", 5)

    def search(query):
        low, high = (
            int(datetime.fromisoformat(text[:19] + "+00:00").timestamp()) * 10**9 + int(text[20:29])
            for (text,) in (query["query.start_time_min"], query["query.start_time_max"])
        )
        names = query.get("query.operation_name")
        rows = sorted(
            (int(s["startTimeUnixNano"]), s["traceId"])
            for s in spans
            if not names or s["name"] in names
        )
        chosen = list(dict.fromkeys([trace for at, trace in rows[::-1] if low <= at <= high][:15]))[
            :5
        ]
        return [span for span in spans if span["traceId"] in chosen]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            found = search(parse_qs(urlsplit(self.path).query))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(
                    {"result": {"resourceSpans": [{"scopeSpans": [{"spans": found}]}]}}
                ).encode()
            )

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/search?service=job"
        found = torch_otel.load_report(url, lookback_days=30_000).to_dict()
        server.shutdown()
    assert (found["spans"], found["coverage"]["steps"]) == (len(spans), 600)
