import asyncio
import pickle

import pytest

from torch_otel import wait_counter


@pytest.fixture
def recording(record, monkeypatch):
    made = record()
    clock = "torch_otel.capture.wait_counters.perf_counter_ns"
    monkeypatch.setattr(clock, lambda: int(made.clock.now() * 1e9))
    return made


def exactly(seconds):
    return pytest.approx(seconds, abs=0.001)


def reading(telemetry, name):
    return [
        telemetry.total(f"pytorch.wait_counter.{part}", name=name)
        for part in ("calls", "time", "active")
    ]


def test_calls_time_and_active_across_nesting_and_exceptions(recording):
    @wait_counter("io")
    def fail():
        recording.spend(0.05)
        raise KeyError

    with wait_counter("io"):
        with pytest.raises(KeyError):
            fail()
        calls, seconds, active = reading(recording.flush(), "io")
    assert (calls, active, seconds) == (2, 1, exactly(0.1))
    assert reading(recording.finish(), "io")[2] == 0
    assert pickle.loads(pickle.dumps(wait_counter("io"))) is wait_counter("io")


def test_async_functions_and_generators_are_timed_while_they_run(recording):
    @wait_counter("async")
    async def fetch(value):
        await asyncio.sleep(0)
        recording.spend(0.05)
        return value

    @wait_counter("generator")
    def produce():
        recording.spend(0.05)
        yield 1

    async def both():
        return await asyncio.gather(fetch(1), fetch(2))

    assert (asyncio.run(both()), list(produce())) == ([1, 2], [1])
    telemetry = recording.finish()
    assert reading(telemetry, "async")[1] == exactly(
        0.05 + 0.1
    )  # the second also waits for the first
    assert reading(telemetry, "generator")[1] == exactly(0.05)
