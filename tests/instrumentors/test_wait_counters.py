import asyncio
import pickle
import threading
import time

import pytest
import torch
from opentelemetry.instrumentation.pytorch import WaitCounterInstrumentor, wait_counters

from torch_otel import wait_counter


def reading(telemetry, name):
    return [
        telemetry.total(f"pytorch.wait_counter.{part}", name=name)
        for part in ("calls", "time", "active")
    ]


def test_calls_time_and_active_across_nesting_and_exceptions(record):
    recording = record()

    @wait_counter("io")
    def fail():
        time.sleep(0.05)
        raise KeyError

    with wait_counter("io"):
        with pytest.raises(KeyError):
            fail()
        calls, seconds, active = reading(recording.flush(), "io")
    assert (calls, active, seconds >= 0.1) == (2, 1, True)
    assert reading(recording.finish(), "io")[2] == 0
    assert pickle.loads(pickle.dumps(wait_counter("io"))) is wait_counter("io")


def test_threads_share_one_counter(record):
    recording, shared = record(), wait_counter("shared")

    def work():
        for _ in range(20_000):
            with shared:
                pass

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    calls, seconds, active = reading(recording.finish(), "shared")
    assert (calls, active, seconds > 0) == (80_000, 0, True)


def test_async_functions_and_generators_are_timed_while_they_run(record):
    recording = record()

    @wait_counter("async")
    async def fetch(value):
        await asyncio.sleep(0.05)
        return value

    @wait_counter("generator")
    def produce():
        time.sleep(0.05)
        yield 1

    async def both():
        return await asyncio.gather(fetch(1), fetch(2))

    assert (asyncio.run(both()), list(produce())) == ([1, 2], [1])
    telemetry = recording.finish()
    assert reading(telemetry, "async")[1] >= 0.1
    assert reading(telemetry, "generator")[1] >= 0.05


def test_torchs_own_counters_are_exported_within_a_budget(record):
    from torch.monitor import _WaitCounter

    recording = record()
    if WaitCounterInstrumentor().patches.missing:
        pytest.skip("this torch can't list its wait counters")
    for name in [f"pytorch.wait_counter.test{index}" for index in range(100)]:
        with _WaitCounter(name).guard(), wait_counter("wake"):
            pass
    telemetry = recording.finish()
    assert 10 < len(telemetry.metric("pytorch.wait_counter.calls")) <= wait_counters.MOST_NAMES + 1
    assert telemetry.total("torch_otel.dropped", kind="wait_counter_names") > 70


def test_counters_of_c10d_the_store_and_the_compiler_are_among_them(job):
    import sys

    if "wait_counter_values" not in torch._C._distributed_c10d._get_handler_names():
        pytest.skip("this torch can't list its wait counters")
    code = (
        "import torch, torch_otel; torch_otel.instrument()\n"
        "torch.distributed.init_process_group('gloo', 'tcp://127.0.0.1:0', rank=0, world_size=1)\n"
        "torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))"
    )
    telemetry = job.start(sys.executable, "-c", code).wait().telemetry
    for name in ("c10d.init_process_group", "TCPStore__init", "dynamo_compile"):
        calls, seconds, active = reading(telemetry, f"pytorch.wait_counter.{name}")
        assert (calls >= 1, 0 < seconds < 120, active) == (True, True, 0)
