import pytest
import torch

pytest.importorskip("torchtnt")

from torchtnt import framework
from torchtnt.framework.auto_unit import AutoUnit

from tests.jobs.tnt_job import BATCH, EPOCHS, STEPS, WAIT_S, SlowLoader, Unit


class EveryLoop(Unit, framework.EvalUnit, framework.PredictUnit):
    def eval_step(self, state, data):
        self.module(data[0])

    def predict_step(self, state, data):
        self.module(data[0])


def test_the_loss_is_unchanged_and_steps_have_their_phases(record):
    bare, unit = Unit(), Unit()
    framework.train(bare, SlowLoader(), max_epochs=EPOCHS)
    recording = record()
    framework.train(unit, SlowLoader(recording.spend), max_epochs=EPOCHS)
    telemetry = recording.finish()
    assert unit.loss == bare.loss
    assert telemetry.step_values("step.global") == list(range(EPOCHS * STEPS))
    phases = telemetry.children(telemetry.steps()[-1])
    assert [phase.name for phase in phases] == ["data", "forward", "backward", "optimizer"]
    assert phases[0].seconds >= WAIT_S


@pytest.mark.parametrize("mode", ["evaluate", "predict"])
def test_loops_with_no_optimizer_have_steps_and_an_epoch(record, mode):
    recording = record()
    getattr(framework, mode)(EveryLoop(), SlowLoader(recording.spend))
    telemetry = recording.finish()
    assert telemetry.step_values("step.mode") == [mode] * STEPS
    assert telemetry.one("epoch")["epoch.items.samples"] == STEPS * BATCH
    assert telemetry.total("pytorch.step.throughput", mode=mode) > 0


def test_in_fit_evaluation_is_between_steps(record):
    recording = record()
    framework.fit(
        EveryLoop(),
        SlowLoader(recording.spend),
        SlowLoader(recording.spend),
        max_epochs=EPOCHS,
        evaluate_every_n_steps=3,
    )
    telemetry = recording.finish()
    assert telemetry.total("pytorch.step.items") == EPOCHS * STEPS * BATCH
    assert [epoch["epoch.steps"] for epoch in telemetry.named("epoch")] == [STEPS] * EPOCHS
    assert telemetry.steps()[3]["step.gap.duration"] >= STEPS * WAIT_S


def test_a_step_that_takes_the_iterator_and_a_prefetching_unit(record):
    from collections.abc import Iterator

    class Pulling(Unit):
        def train_step(self, state, data: Iterator[tuple]):
            super().train_step(state, next(data))

    class Automatic(AutoUnit):
        def compute_loss(self, state, data):
            return self.module(data[0]).sum(), None

        def configure_optimizers_and_lr_scheduler(self, module):
            return torch.optim.SGD(module.parameters(), lr=0.01), None

    for unit in (Pulling(), Automatic(module=torch.nn.Linear(4, 1), device=torch.device("cpu"))):
        recording = record()
        framework.train(unit, SlowLoader(recording.spend), max_epochs=EPOCHS)
        assert recording.finish().step_values("step.items.samples") == [BATCH] * EPOCHS * STEPS


def test_an_exception_fails_its_step(record):
    recording, unit = record(), Unit()
    with pytest.raises(RuntimeError, match="shapes"):
        framework.train(unit, [(torch.ones(1, 9), torch.ones(1))], max_epochs=1)
    assert recording.finish().step_values("error.type") == ["RuntimeError"]
