import logging
import sys

import pytest

from torch_otel.capture import guard
from torch_otel.export import otlp
from torch_otel.model import settings

NOT_FOUND = "Failed to export metrics batch code: 404, reason: Not Found"


def complaint(thread, message=NOT_FOUND):
    record = logging.makeLogRecord({"name": "opentelemetry.exporter.otlp", "msg": message})
    record.threadName = thread
    return record


@pytest.mark.parametrize("message", [NOT_FOUND, "metrics: UNIMPLEMENTED", "Transient error"])
def test_the_users_own_exporter_says_all_that_it_has_to_say(caplog, monkeypatch, message):
    monkeypatch.delitem(sys.modules, settings.LAUNCHER, raising=False)
    keep = otlp.RepeatFilter()
    assert [keep.filter(complaint("OtelPeriodicReader", message)) for _ in range(3)] == [True] * 3
    assert caplog.messages == []


def test_our_own_exporter_repeats_nothing_and_explains_a_lone_jaeger(caplog, monkeypatch):
    monkeypatch.setattr("torch_otel.capture.guard._said", set())
    keep = otlp.RepeatFilter()
    assert [keep.filter(complaint("torch-otel-otlp", "Transient")) for _ in range(2)] == [
        True,
        False,
    ]
    assert not keep.filter(complaint("torch-otel-otlp"))
    assert "lone Jaeger" in caplog.text


@pytest.mark.parametrize(
    ("setting", "used", "warnings"),
    [
        (" GRPC", "grpc", 0),
        ("http/protobuf", "http/protobuf", 0),
        ("http/json", "http/protobuf", 1),
    ],
)
def test_a_protocol_that_we_cannot_speak_is_named_once(
    monkeypatch, caplog, setting, used, warnings
):
    monkeypatch.setattr(guard, "_said", set())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", setting)
    assert [otlp.protocol("traces"), otlp.protocol("metrics")] == [used, used]
    assert sum(setting in message for message in caplog.messages) == warnings
