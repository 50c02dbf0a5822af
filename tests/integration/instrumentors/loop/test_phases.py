import dataclasses
import io
import queue
import threading

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from opentelemetry.instrumentation.pytorch.loop import batches
from torch import nn
from torch.utils.data import DataLoader

import torch_otel
from tests.support.loops import loader, one_ahead, train

PHASES = ["data", "forward", "backward", "optimizer"]


def wrap(kind, compiled):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        for module in (model[0], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
    return torch.compile(model, backend="aot_eager") if compiled else model


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", ["plain", "ddp", "fsdp"])
def test_every_kind_of_model_has_four_phases(record, lone_world, kind, compiled):
    lone_world()
    recording = record()
    train(loader(), wrap(kind, compiled))
    telemetry = recording.finish()
    children = ([span.name for span in telemetry.children(lane)] for lane in telemetry.steps())
    assert [[name for name in each if name != "compile"] for each in children] == [PHASES] * 3
    assert [telemetry.count("pytorch.step.phase.duration", phase=p) for p in PHASES] == [3] * 4


@pytest.mark.parametrize("kind", ["plain", "ddp", "fsdp"])
def test_compiled_graphs_and_breaks_are_as_without_us(record, lone_world, kind):
    from torch._dynamo.utils import counters

    def compile_and_count():
        counters.clear()
        model = wrap(kind, compiled=True)
        optimizer = torch.optim.Adam(model.parameters())

        @torch.compile(backend="aot_eager")
        def whole_step(batch):
            model.train()
            (loss := model(batch).sum()).backward()
            torch.distributed.all_reduce(loss.detach())
            optimizer.step()

        for batch in loader(8):
            model(batch).sum().backward()
            whole_step(batch)
        return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    lone_world()
    bare = compile_and_count()
    recording = record()
    assert compile_and_count() == bare
    assert bare[0] > 0
    assert len(recording.finish().steps()) == 2


def test_no_module_gets_a_hook(record):
    record()
    train(loader(), model := nn.Linear(4, 1))
    assert [*model._forward_hooks, *model._forward_pre_hooks] == []
    assert not nn.modules.module._global_forward_pre_hooks


def on_a_thread(data):
    ready = queue.Queue(2)
    threading.Thread(
        target=lambda: [ready.put(batch) for batch in (*data, None)], daemon=True
    ).start()
    while (batch := ready.get()) is not None:
        yield batch


@pytest.mark.parametrize("feed", [iter, one_ahead, on_a_thread])
def test_samples_and_epochs_are_what_was_trained_on(record, feed):
    recording, data = record(), loader()
    next(iter(data))  # a look at one batch
    train(batch for _ in range(2) for batch in feed(data))
    telemetry = recording.finish()
    assert telemetry.step_values("step.items.samples") == [4, 4, 2] * 2
    epochs = telemetry.named("epoch")
    assert [(e["epoch.number"], e["epoch.steps"], e["epoch.items.samples"]) for e in epochs] == [
        (0, 3, 10),
        (1, 3, 10),
    ]
    assert epochs[1].links == [(lane.trace, lane.id) for lane in telemetry.steps()[3:]]


def test_a_batch_that_was_only_prefetched_is_not_counted(record):
    recording, data = record(), one_ahead(loader(40))
    train(next(data) for _ in range(3))
    assert recording.finish().total("pytorch.step.items") == 12


@pytest.mark.parametrize("after_optimizer", [False, True])
@pytest.mark.parametrize(
    "source", [loader, lambda: list(torch.ones(3, 2, 4))], ids=["loader", "list"]
)
def test_added_items_go_to_their_own_step(record, source, after_optimizer):
    recording, model = record(), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index, batch in enumerate(source()):
        if not after_optimizer:
            torch_otel.add_items(tokens=100 + index, samples=7)
        model(batch).sum().backward()
        optimizer.step()
        if after_optimizer:
            torch_otel.add_items(tokens=100 + index, samples=7)
    telemetry = recording.finish()
    assert telemetry.step_values("step.items.tokens") == [100, 101, 102]
    assert telemetry.total("pytorch.step.items", item="samples") == 21


@dataclasses.dataclass
class Batch:
    name: str
    features: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(5, 2),
        (torch.tensor(1), torch.ones(5)),
        {"meta": None, "inputs": {"ids": torch.ones(5, 9)}},
        Batch("a", torch.ones(5)),
        np.ones((5, 3)),
        ["text"] * 5,
        nn.utils.rnn.pack_sequence([torch.ones(3)] * 5),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_samples_are_inferred_from_the_batch(batch):
    assert batches.contents(batch).samples == 5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_checkpoints_get_one_span_and_a_wait_counter(record, tmp_path):
    recording, state = (
        record(trace_first=0, trace_every=0),
        {"a": torch.ones(2), "b": torch.ones(3)},
    )
    train(loader())
    torch.save(state, tmp_path / "one")
    torch.load(tmp_path / "one")
    dcp.save(state, checkpoint_id=tmp_path / "many")
    dcp.load(state, checkpoint_id=tmp_path / "many")
    torch.save(state, io.BytesIO())
    train(DataLoader(range(2), collate_fn=lambda _: torch.load(tmp_path / "one")["a"].repeat(2)))
    telemetry = recording.finish()
    for action in ("save", "load"):
        spans = telemetry.named(f"checkpoint.{action}")
        assert [s["checkpoint.api"] for s in spans] == [
            f"torch.{action}",
            f"torch.distributed.checkpoint.{action}",
        ]
        assert telemetry.total("pytorch.wait_counter.calls", name=f"checkpoint.{action}") == 2


def test_batches_skipped_on_a_resume_are_not_counted(record):
    recording, data = record(), loader(40)
    train(batch for epoch in range(2) for i, batch in enumerate(data) if epoch or i >= 6)
    telemetry = recording.finish()
    assert [epoch["epoch.steps"] for epoch in telemetry.named("epoch")] == [4, 10]
    assert len(telemetry.named("data", step=4)) == 1


def test_a_validation_batch_inside_an_iteration_is_not_trained_on(record):
    def peeking():
        for batch in loader():
            with torch.no_grad():
                next(iter(loader(50, 25)))
            yield batch

    recording = record()
    train(peeking())
    assert recording.finish().step_values("step.items.samples") == [4, 4, 2]


def test_a_process_that_only_evaluates_stays_dormant_and_bounded(record):
    recording = record()
    for _ in range(300):
        list(loader())
    assert not recording.recorder.awake
    assert len(recording.threads.here().open.read) <= 64
