import contextlib

import pytest
import torch
from opentelemetry import trace
from opentelemetry.instrumentation.pytorch.loop import optimizers
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased, TraceIdRatioBased
from torch import nn
from torch.utils.data import DataLoader

import torch_otel


def parts(optimizer=torch.optim.SGD):
    model = nn.Linear(4, 1)
    return model, optimizer(model.parameters(), lr=0.1)


def learn(model, batch=None):
    model(torch.ones(2, 4) if batch is None else batch).sum().backward()


def batches(count, loader):
    return DataLoader(torch.ones(2 * count, 4), 2) if loader else [torch.ones(2, 4)] * count


def plain(loader):
    model, optimizer = parts()
    for batch in batches(4, loader):
        learn(model, batch)
        optimizer.step()


def accumulation(loader):
    model, optimizer = parts()
    for index, batch in enumerate(batches(12, loader)):
        learn(model, batch)
        if index % 3 == 2:
            optimizer.step()


def nested(loader):
    class Outer(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            parameters = list(parameters)
            super().__init__(parameters, {})
            self.inner = torch.optim.SGD(parameters, lr)

        def step(self):
            self.inner.step()
            self.inner.step()

    model, optimizer = parts(Outer)
    for batch in batches(4, loader):
        learn(model, batch)
        optimizer.step()


def two_optimizers(loader):
    model = nn.Linear(4, 1)
    optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
    for batch in batches(4, loader):
        learn(model, batch)
        for optimizer in optimizers:
            optimizer.step()


def adversarial(loader):
    (critic, first), (generator, second) = parts(), parts()
    for index, batch in enumerate(batches(4, loader)):
        learn(critic, batch)
        first.step()
        if index % 2:
            learn(generator, batch)
            second.step()


def scaler_skips(loader):
    (model, optimizer), scaler = parts(), torch.amp.GradScaler("cpu")
    for index, batch in enumerate(batches(4, loader)):
        optimizer.zero_grad()
        scaler.scale(model(batch).sum() * (float("inf") if index == 1 else 1e-6)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**15


def compiled_optimizer(loader):
    model, optimizer = parts(torch.optim.Adam)
    torch.compiler.reset()
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for batch in batches(4, loader):
        learn(model, batch)
        update()


def closure(loader):
    model, optimizer = parts(torch.optim.LBFGS)

    def loss():
        optimizer.zero_grad()
        (value := model(batch).square().sum()).backward()
        return value

    for batch in batches(4, loader):  # noqa: B007
        optimizer.step(loss)


def in_backward(loader):
    model = nn.Linear(4, 1)
    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    for batch in batches(4, loader):
        learn(model, batch)


def replaced_optimizer(loader):
    model, optimizer = parts()
    for index, batch in enumerate(batches(4, loader)):
        if index == 2:
            optimizer = torch.optim.Adam(model.parameters())
        learn(model, batch)
        optimizer.step()


def optimizer_raises_once(loader):
    model, optimizer = parts()
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    for batch in batches(4, loader):
        learn(model, batch)
        optimizer.step()


def inside_the_wrapper(loader):
    """As in Lightning's manual optimization, where DDP's forward pass runs the whole step."""

    class Whole(nn.Linear):
        def forward(self, batch):
            super().forward(batch).sum().backward()
            optimizer.step()

    torch.distributed.init_process_group(
        "gloo", rank=0, world_size=1, store=torch.distributed.HashStore()
    )
    model = nn.parallel.DistributedDataParallel(Whole(4, 1))
    model.require_backward_grad_sync = False
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches(4, loader):
        model(batch)
    torch.distributed.destroy_process_group()


LOOPS = [
    inside_the_wrapper,
    plain,
    accumulation,
    nested,
    two_optimizers,
    adversarial,
    scaler_skips,
    compiled_optimizer,
    closure,
    in_backward,
    replaced_optimizer,
    optimizer_raises_once,
]


@pytest.mark.parametrize("loader", [True, False], ids=["loader", "no_loader"])
@pytest.mark.parametrize("loop", LOOPS)
def test_steps_are_counted_as_a_person_would(record, loop, loader):
    recording = record()
    loop(loader)
    telemetry = recording.finish()
    telemetry.assert_whole()
    assert [root["step.number"] for root in telemetry.named("step")] == [0, 1, 2, 3]
    assert telemetry.count("pytorch.step.duration") == 4
    samples = (24 if loop is accumulation else 8) * loader
    assert telemetry.total("pytorch.step.items") == samples


def test_a_step_holds_all_its_passes_and_optimizers(record):
    recording = record()
    adversarial(loader=True)
    telemetry = recording.finish()
    phases = [span.name for span in telemetry.children(telemetry.steps()[1])]
    assert phases == ["data", *["forward", "backward", "optimizer"] * 2]


def test_with_no_loader_a_step_starts_where_the_last_ended(record):
    recording = record()
    plain(loader=False)
    lanes = recording.finish().steps()
    assert [lane.start for lane in lanes[1:]] == [lane.end for lane in lanes[:-1]]


def test_explicit_steps_replace_detection(record):
    recording = record()
    for _ in range(2):
        with torch_otel.step():
            plain(loader=False)
            with torch_otel.step():
                pass
        plain(loader=False)
    assert recording.finish().step_values("step.number") == [0, 1]


def test_a_failing_step_is_traced_though_not_scheduled(record):
    recording = record(trace_first=0, trace_every=0)
    with pytest.raises(KeyError), torch_otel.step():
        raise KeyError("batch")
    telemetry = recording.finish()
    (lane,) = telemetry.steps()
    assert (lane.parent, lane["error.type"]) == (None, "KeyError")
    assert telemetry.named("step") == []


def mark(count):
    for _ in range(count):
        with torch_otel.step():
            pass


def test_the_schedule_follows_the_settings(record):
    recording = record(trace_first=2, trace_every=5)
    mark(12)
    assert [root["step.number"] for root in recording.finish().named("step")] == [0, 1, 5, 10]


def test_the_users_sampler_is_asked_about_the_root(record):
    recording = record({"sampler": ParentBased(TraceIdRatioBased(0.25))}, trace_every=1)
    mark(400)
    telemetry = recording.finish()
    telemetry.assert_whole()
    assert 40 < len(telemetry.named("step")) == len(telemetry.steps()) < 170
    assert telemetry.count("pytorch.step.duration") == 400


def test_a_sampler_that_is_off_gets_no_span_at_all(record):
    recording = record({"sampler": ALWAYS_OFF})
    plain(loader=True)
    assert recording.finish().spans == []


def test_a_resumed_job_shows_its_own_numbers(record):
    recording = record()
    torch_otel.set_step(48_000)
    plain(loader=True)
    telemetry = recording.finish()
    assert telemetry.step_values("step.global") == [48_000, 48_001, 48_002, 48_003]
    assert telemetry.named("backward")[1]["step.global"] == 48_001


def test_users_spans_join_a_traced_step_and_are_otherwise_untouched(record):
    recording = record(trace_first=1, trace_every=0)
    for name in ("traced", "untraced"):
        with torch_otel.step(), recording.tracer.start_as_current_span(name):
            pass
    assert trace.get_current_span() is trace.INVALID_SPAN
    telemetry = recording.finish()
    assert telemetry.parent(telemetry.one("traced")) is telemetry.steps()[0]
    assert telemetry.one("untraced").parent is None


def test_work_outside_steps_goes_under_the_users_span_or_an_interval(record, lone_world):
    recording = record()
    lone_world()
    plain(loader=True)
    with recording.tracer.start_as_current_span("evaluate"):
        torch.distributed.all_reduce(torch.ones(1))
    torch.distributed.barrier()
    telemetry = recording.finish()
    roots = [
        telemetry.root(telemetry.one(n)).name
        for n in ("init_process_group", "all_reduce", "barrier")
    ]
    assert roots == ["setup", "evaluate", "interval"]


def test_a_step_with_100_000_collectives_keeps_the_longest(record):
    from torch_otel.model.records import Group, Request
    from torch_otel.model.sites import CallSite

    recording, group = record(), Group("0", "0", range(2), "gloo")
    thread = recording.threads.here().thread
    with torch_otel.step():
        for index in range(100_000):
            site, now = CallSite(thread, Request("all_reduce", index), group), recording.clock.now()
            recording.recorder.tape.write(site, now, 0.0, 0)
            recording.recorder.tape.write(site, now + (1 if index == 77 else 1e-7), now, 0)
    telemetry = recording.finish()
    (lane,) = telemetry.steps()
    kept = telemetry.collectives()
    assert len([span for span in telemetry.spans if span.trace == lane.trace]) == 512
    assert 77 in {call["size"] for call in kept}
    assert lane["torch_otel.spans_omitted"] == 100_000 - len(kept)
    assert telemetry.total("torch_otel.dropped", kind="spans") == 100_000 - len(kept)
    assert telemetry.count("pytorch.collective.duration") == 100_000


def test_a_burst_of_traced_steps_does_not_overflow_the_sdks_queue(record):
    recording = record(trace_every=1)
    mark(5000)
    assert len(recording.finish().named("step")) == 5000


@pytest.mark.parametrize("loader", [True, False], ids=["loader", "no_loader"])
def test_a_loop_with_no_optimizer_has_steps(record, loader, monkeypatch):
    monkeypatch.setattr(optimizers, "_existing", list)  # other tests' would be waited for
    recording, model = record(), nn.Linear(4, 1)
    for batch in batches(4, loader):
        learn(model, batch)
        with torch.no_grad():
            model.weight -= 0.1 * model.weight.grad
    telemetry = recording.finish()
    assert telemetry.step_values("step.items.samples") == [2 if loader else None] * 4
    assert len(telemetry.named("epoch")) == loader


def test_an_optimizer_from_before_instrumenting_still_accumulates(record):
    model, optimizer = parts()
    recording = record()
    for index in range(6):
        learn(model)
        if index % 3 == 2:
            optimizer.step()
    assert recording.finish().step_values("step.number") == [0, 1]
