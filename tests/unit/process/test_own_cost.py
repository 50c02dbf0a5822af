import threading
import time

import pytest

from tests.support.building import Builder
from tests.support.rig import Rig
from torch_otel.capture import guard
from torch_otel.capture.system import cpu
from torch_otel.model import names
from torch_otel.process.own_cost import OwnCost


def test_hooks_are_timed_in_some_steps_once_each_and_our_threads_in_full(monkeypatch):
    used = {"hooks": 0.0, "threads": 5.0}
    monkeypatch.setattr(time, "thread_time", lambda: used["hooks"])
    monkeypatch.setattr(cpu, "used_seconds", lambda native_id: used["threads"])
    ours = threading.Thread(name="torch-otel")
    monkeypatch.setattr(threading.Thread, "native_id", 1)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread(), ours])
    inner = guard.guarded(lambda: used.update(hooks=used["hooks"] + 0.001))
    hook, rig = guard.guarded(lambda: (inner(), inner())), Rig().make("main")
    cost = OwnCost(rig.recorder.hook_time)
    assert cost.attributes() == {}
    for _ in range(100):
        hook()
        rig.train()
        used["threads"] += 0.003
    assert rig.recorder.hook_time.timed_steps == 8
    assert cost.attributes() == {names.RUN_OVERHEAD: pytest.approx(0.005)}


def test_the_report_gives_the_mean_ranks_share_and_null_where_none_is_known():
    assert Builder(2).train(5).report()["overhead"] is None
    job = Builder(2)
    job.notes = lambda step, rank: {names.RUN_OVERHEAD: 0.001 + 0.002 * rank}
    assert job.train(5).report()["overhead"] == pytest.approx(
        {"seconds_per_step": 0.002, "share": 0.02}
    )
