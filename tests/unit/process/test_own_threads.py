import itertools
import threading
from types import SimpleNamespace

import pytest

from torch_otel.process import own_threads


def rests_in(seconds, thread_name, monkeypatch):
    """When work of that length rested, with a chance to every 0.3 ms."""
    clock, rests = SimpleNamespace(now=100.0), []

    def sleep(length):
        rests.append(clock.now - 100)
        clock.now += length

    def work():
        slices = own_threads.Slices()
        for _ in range(round(seconds / 0.0003)):
            clock.now += 0.0003
            slices.rest_if_due()

    monkeypatch.setattr(
        own_threads, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    )
    thread = threading.Thread(target=work, name=thread_name)
    thread.start()
    thread.join()
    return rests


@pytest.mark.parametrize("thread", ["torch-otel", "OtelBatchSpanRecordProcessor"])
def test_bulk_work_lets_go_of_the_gil_after_each_millisecond(thread, monkeypatch):
    rests = rests_in(0.03, thread, monkeypatch)
    assert len(rests) == 25
    assert max(later - rest for rest, later in itertools.pairwise(rests)) < 0.0025


def test_work_that_is_behind_stops_resting(monkeypatch):
    assert 0.24 < rests_in(2, "torch-otel", monkeypatch)[-1] < 0.25


def test_the_jobs_own_thread_never_rests(monkeypatch):
    assert rests_in(0.03, "MainThread", monkeypatch) == []
