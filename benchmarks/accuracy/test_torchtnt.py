import statistics

import pytest

pytest.importorskip("torchtnt")

from torchtnt import framework
from torchtnt.framework.callbacks import ThroughputLogger

from tests.jobs.tnt_job import BATCH, EPOCHS, STEPS, SlowLoader, Unit
from torch_otel.model.clock import SYSTEM_CLOCK


class Logged(list):
    def log(self, name, value, step):
        self.append((name, value, step))


def test_throughput_agrees_with_tnts_own_logger(record):
    recording, logged = record(clock=SYSTEM_CLOCK), Logged()
    callbacks = [ThroughputLogger(logged, {"samples": BATCH})]
    framework.train(Unit(), SlowLoader(), max_epochs=EPOCHS, callbacks=callbacks)
    telemetry = recording.finish()
    ours = telemetry.step_values("step.throughput.samples")
    by_step = [ours[step - 1] / value for name, value, step in logged if "step gran" in name]
    by_epoch = [value for name, value, _ in logged if "epoch gran" in name]
    assert len(ours) == EPOCHS * STEPS == len(by_step)
    assert statistics.median(by_step) == pytest.approx(1, rel=0.05)
    epochs = [epoch["epoch.throughput.samples"] for epoch in telemetry.named("epoch")]
    assert epochs == pytest.approx(by_epoch, rel=0.05)
