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
    if "wait_counter_values" not in torch._C._distributed_c10d._get_handler_names():
        pytest.skip("this torch can't list its wait counters")
    code = (
        "import torch, torch_otel; torch_otel.instrument()\n"
        "torch.distributed.init_process_group('gloo', 'tcp://127.0.0.1:0', rank=0, world_size=1)\n"
        "torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))"
    )
    began = time.monotonic()
    telemetry = job.fork("-c", code).wait().telemetry
    for name in ("c10d.init_process_group", "TCPStore__init", "dynamo_compile"):
        calls, seconds, active = reading(telemetry, f"pytorch.wait_counter.{name}")
        assert (calls >= 1, 0 < seconds < time.monotonic() - began, active) == (True, True, 0)
