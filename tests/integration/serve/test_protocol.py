"""What `serve` answers."""

import base64
import gzip
import http.client
import json
import socket
import time

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.launching import command, eventually, free_port, report, verdicts
from tests.support.serving import JSON, PROTOBUF, Pair, Server, ask, encoded, send, whole_run
from torch_otel.serve.web import MOST_BYTES

SLOW = [("straggler", [1], "data")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("serve"), "--max-ranks", 100) as started:
        yield started
        assert "Traceback" not in started.output


@pytest.mark.parametrize("form", [PROTOBUF, JSON])
@pytest.mark.parametrize("packing", ["identity", "gzip"])
def test_each_form_makes_a_run_folder_and_what_is_sent_again_counts_once(server, form, packing):
    name = f"{form[-4:]}-{packing}"
    body = encoded(spans := whole_run(name, late=0.05), form)
    body = gzip.compress(body) if packing == "gzip" else body
    for _ in range(2):
        status, reply, headers = ask(
            f"{server.url}/v1/traces", body, Content_Type=form, Content_Encoding=packing
        )
        assert (status, headers["Content-Type"], reply.strip(b"{}")) == (200, form, b"")
    found = report(server.out / name)
    assert (found["steps"], {row["calls"] for row in found["collectives"]}) == (60, {60})
    assert len(spans) - 10 < found["spans"] <= len(spans)  # only the latest `progress` is kept
    assert verdicts(server.out / name) == SLOW
    assert found["verdict"] == server.ended(name)["verdict"]


@pytest.mark.parametrize(
    ("body", "packing", "status", "said"),
    [
        (b"\xff" * 9, "identity", 400, "not an OTLP export request"),
        (b"plain", "gzip", 400, "not gzip"),
        (gzip.compress(b"a" * 99)[:-5], "gzip", 400, "whole gzip"),
        (gzip.compress(bytes(MOST_BYTES + 1), 1), "gzip", 413, "32 MiB"),
        (b"", "br", 415, "gzip"),
    ],
    ids=["not protobuf", "not gzip", "cut off", "too large unpacked", "other packing"],
)
def test_a_bad_request_is_refused_with_a_status_message(server, body, packing, status, said):
    answer = ask(f"{server.url}/v1/traces", body, Content_Type=PROTOBUF, Content_Encoding=packing)
    assert (answer[0], said in Status.FromString(answer[1]).message) == (status, True)


@pytest.mark.parametrize(
    "body",
    [b"[]", b"{", b'{"resourceSpans": 3}', b'{"resourceSpans": [3]}', b"[" * 10**5],
    ids=lambda body: body[:24].decode(),
)
def test_json_that_is_not_otlp_is_refused_in_json(server, body):
    status, reply, _ = ask(f"{server.url}/v1/traces", body, Content_Type=f"{JSON}; charset=utf-8")
    assert (status, "not an OTLP" in json.loads(reply)["message"]) == (400, True)


def announce(server, length):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    connection.request(
        "POST", "/v1/traces", headers={"Content-Type": PROTOBUF, "Content-Length": length}
    )
    return connection


def test_a_large_request_is_refused_before_it_is_sent(server):
    connection = announce(server, MOST_BYTES + 1)
    assert connection.getresponse().status == 413
    connection.close()


def test_a_server_that_is_behind_asks_for_the_request_again_and_then_takes_it(server):
    def answer():
        return ask(f"{server.url}/v1/traces", b"\n\0" * 500, Content_Type=PROTOBUF)

    def fill():
        """An upload that is refused itself makes room again, so it takes a few."""
        waiting.append(announce(server, MOST_BYTES))
        waiting[-1].send(bytes(MOST_BYTES - 1))
        time.sleep(0.5)
        status, _, headers = answer()
        return status == 503 and headers["Retry-After"]

    waiting = []
    eventually(fill)
    for connection in waiting:
        connection.close()
    eventually(lambda: answer()[0] == 200)


def test_spans_past_a_limit_are_a_partial_success_and_the_rest_are_kept(server):
    wide = [span for span in Pair("wide", 101).end() if span.name == "rank.exit"]
    body = encoded(wide + whole_run("narrow"))
    status, reply, _ = ask(f"{server.url}/v1/traces", body, Content_Type=PROTOBUF)
    partial = trace_service_pb2.ExportTraceServiceResponse.FromString(reply).partial_success
    assert (status, partial.rejected_spans, "--max-ranks" in partial.error_message) == (
        200,
        2,
        True,
    )
    assert (server.ended("narrow")["steps"], "wide" in server.runs()) == (60, False)


def test_a_runs_name_is_no_path_and_stays_text(server):
    name = "../../<img src=x>"
    send(server.url, whole_run(name))
    server.ended(name)
    (folder,) = server.out.glob("*img*")
    assert {path.name for path in server.folder.iterdir()} <= {"log", "out", "hooked"}
    for path in ("", f"runs/{folder.name}"):
        page = ask(f"{server.url}/{path}")[1].decode()
        assert ("<img" in page, "&lt;img" in page) == (False, True)
    assert ask(f"{server.url}/runs/..%2Fout")[0] == 404


def test_with_no_token_it_answers_only_to_loopback_names(server):
    assert ask(server.url, Host="runs.example")[0] == 403
    assert ask(server.url, Host="localhost:1")[0] == 200


def test_with_a_token_all_but_the_health_check_need_it(tmp_path):
    port, bearer = free_port(), {"Authorization": "Bearer open"}
    with Server(tmp_path, "--grpc-port", port, TORCH_OTEL_SERVE_TOKEN=" open\n") as server:
        assert ask(f"{server.url}/healthz")[0] == 200
        assert ask(server.url)[0] == ask(server.url, Authorization="Bearer shut")[0] == 401
        assert ask(f"{server.url}/v1/traces", b"", Content_Type=PROTOBUF)[0] == 401
        assert ask(server.url, Authorization=b"Basic " + base64.b64encode(b"me:open"))[0] == 200
        request = trace_service_pb2.ExportTraceServiceRequest.FromString(encoded(whole_run("run")))
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            export = trace_service_pb2_grpc.TraceServiceStub(channel).Export
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                export(request)
            export(request, metadata=[("authorization", "Bearer open")])
        assert server.ended("run", **bearer)["steps"] == 60


def test_it_says_why_it_cannot_start(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, said in (
            (["--host", "0.0.0.0"], "set a token"),
            (["--out", server.out], "another torch-otel serve"),
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--on-finding", "no-such-program"], "no such command"),
        ):
            result = command("serve", "--out", tmp_path, "--port", 0, *options)
            assert (result.returncode, said in result.stderr) == (2, True), result.stderr


def test_after_a_kill_nothing_is_lost_and_no_finding_opens_twice(tmp_path):
    job = Pair("run")
    with Server(tmp_path) as server:
        send(server.url, sent := job.train(300, lambda step: 0.05) + job.hang())
        eventually(lambda: server.hooked)
        server.kill()
        server.begin()
        send(server.url, sent + whole_run("next", late=0.05))
        eventually(lambda: len(server.hooked) > 1)
        assert [(each["run_id"], each["kind"]) for each in server.hooked] == [
            ("run", "hang"),
            ("next", "straggler"),
        ]
        assert server.runs()["run"]["state"] == "hung"
    assert report(server.out / "run")["coverage"] == {"steps": 300, "summarized": 0, "missing": []}
