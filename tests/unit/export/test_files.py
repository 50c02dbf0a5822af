import json
import os
import sys

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from torch_otel.export import files, otlp_json, sending
from torch_otel.model import settings


@pytest.fixture
def tracer(tmp_path):
    files.configure(settings.Settings(output_dir=str(tmp_path), output_limit=0.2))
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(files.FileSpanExporter()))
    yield provider.get_tracer("user", "1")
    provider.shutdown()
    sending.cancel_exit()


def test_spans_are_encoded_as_the_official_protobuf_encoder_has_them(tracer):
    values = {
        "text": "é\n",
        "flag": True,
        "whole": 2**62,
        "real": 0.5,
        "list": [1, 2],
        "odd": float("inf"),
    }
    with tracer.start_as_current_span("outer") as outer:
        span = tracer.start_span(
            "inner", attributes=values, links=[trace.Link(outer.get_span_context(), values)]
        )
        span.add_event("event", values)
        span.set_status(trace.StatusCode.ERROR, "why")
        span.end()
    official = MessageToDict(encode_spans([span]), use_integers_for_enums=True)
    otlp_json._ids_to_hex(official)
    ours, theirs = (
        d["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
        for d in (otlp_json.encode_spans([span]), official)
    )
    for optional in (theirs, theirs["links"][0]):
        optional.pop("flags", None)
    assert ours.pop("parentSpanId") == f"{outer.get_span_context().span_id:016x}"
    assert ours == {key: value for key, value in theirs.items() if key != "parentSpanId"}


def test_rotation_keeps_the_first_part_and_the_newest_within_the_limit(tracer, tmp_path):
    for number in range(1000):
        tracer.start_span(str(number)).end()
    assert sending.drain(400)
    paths = sorted(tmp_path.glob("*/*"))
    names = [
        json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["name"]
        for p in paths
        for line in p.open()
    ]
    assert sum(path.stat().st_size for path in paths) <= 100_000
    assert (len(paths), names[0], names[-1]) == (8, "0", "999")


@pytest.mark.parametrize("run_id", ["../../escape", "/etc", "..", "a b", "x" * 200])
def test_a_run_id_stays_inside_the_folder(tracer, tmp_path, run_id):
    assert files.run_folder(run_id).resolve().parent == tmp_path.resolve()
    assert files.run_folder(run_id) != files.run_folder(run_id + "_")


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_FSIZE")
def test_a_write_that_fails_half_way_leaves_whole_lines_and_is_made_up_for(tracer, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if (child := os.fork()) == 0:  # the limit would also hit pytest's own files
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
            for _ in range(10):
                tracer.start_span("full").end()
            sending.drain(400)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            tracer.start_span("again").end()
            sending.drain(400)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    text = "".join(path.read_text() for path in sorted(tmp_path.glob("*/*")))
    lines = [json.dumps(json.loads(line)) for line in text.splitlines()]
    assert len(lines) == 11
    assert "again" in lines[-1]
