import logging
import sys

import pytest

from torch_otel.export import otlp

NOT_FOUND = "Failed to export metrics batch code: 404, reason: Not Found"


def complaint(thread, message=NOT_FOUND):
    record = logging.makeLogRecord({"name": "opentelemetry.exporter.otlp", "msg": message})
    record.threadName = thread
    return record


@pytest.mark.parametrize("message", [NOT_FOUND, "metrics: UNIMPLEMENTED", "Transient error"])
def test_the_users_own_exporter_says_all_that_it_has_to_say(caplog, monkeypatch, message):
    monkeypatch.delitem(sys.modules, otlp._LAUNCHER, raising=False)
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
