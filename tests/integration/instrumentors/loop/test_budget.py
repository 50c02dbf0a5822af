"""What fills the budget: tokens, FLOPs, compilations, checkpoints and batches from other threads."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from opentelemetry.instrumentation.pytorch.loop import batches, flops
from torch import nn
from torch.utils.data import DataLoader

import torch_otel
from tests.support.launching import eventually
from torch_otel.model.clock import SYSTEM_CLOCK


def train(data, after=lambda: None, model=None):
    model = model or nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in data:
        model(batch["input_ids"] if isinstance(batch, dict) else batch).sum().backward()
        optimizer.step()
        after()


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long, device="meta")  # which has no values to read


@pytest.mark.parametrize(
    ("batch", "batch_size", "expected"),
    [
        ({"input_ids": ids(2, 8), "attention_mask": ids(2, 8)}, 2, (2, 16, False)),
        ([{"input_ids": ids(1, 8)}, ids(1)], 1, (1, 8, False)),
        ({"input_ids": ids(1, 40), "cu_seq_lens_q": ids(6)}, 5, (5, 40, False)),
        ({"input_ids": ids(1, 40)}, 5, (1, 40, True)),
        ({"input_ids": ids(2, 40), "position_ids": ids(2, 40)}, 2, (2, 80, True)),
        ({"pixels": ids(3, 40)}, 3, (3, 0, False)),
    ],
)
def test_tokens_and_packing_are_read_from_shapes(batch, batch_size, expected):
    assert batches.contents(batch, batch_size) == expected


def test_tokens_give_a_labelled_estimate_until_the_user_gives_their_own(record, lone_world):
    recording = record(peak_flops=1e9)
    lone_world()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 2)))
    data = DataLoader([{"input_ids": torch.arange(8)}] * 6, 2)
    train(data, model=model)
    telemetry = recording.flush()
    assert telemetry.step_values("step.items.tokens") == [16] * 3
    assert telemetry.steps()[-1]["run.flops.count"] == 6 * 10 * 48
    assert telemetry.total("pytorch.step.flops.utilization", source="estimated") > 0
    train(data, lambda: torch_otel.add_items(tokens=5, flops=100), model)
    telemetry = recording.flush()
    assert telemetry.step_values("step.items.tokens")[3:] == [5] * 3
    assert telemetry.steps()[-1]["step.flops.source"] == "given"


def test_frozen_weights_cost_less_and_experts_get_no_estimate():
    assert flops.per_token(nn.Linear(4, 2).requires_grad_(False)) == 4 * 10
    assert flops.per_token(nn.ModuleDict({"experts": nn.Linear(4, 2)})) is None


def test_each_compilation_is_a_span_with_its_function_and_failed_guard(record):
    recording = record()
    torch.compiler.reset()

    @torch.compile(backend="eager")
    def scale(x, mode):
        return x * len(mode)

    for mode in ("a", "a", "bb"):
        scale(torch.ones(2), mode)
    telemetry = recording.finish()
    first, second = sorted(telemetry.named("compile"), key=lambda span: span.start)
    assert (
        first.attributes["code.function.name"] == second.attributes["code.function.name"] == "scale"
    )
    assert first.get("compile.failed_guard") is None
    assert "mode" in second["compile.failed_guard"]
    assert telemetry.total("pytorch.compile.calls") == 2


def test_safetensors_is_one_checkpoint(record, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    recording = record()
    safetensors.save_model(nn.Linear(2, 2), tmp_path / "model")
    assert recording.finish().one("checkpoint.save")["checkpoint.api"] == "safetensors.save_model"


@pytest.mark.parametrize("kind", ["stateful", "nodes"])
def test_torchdatas_loaders_give_data_waits_samples_and_epochs(record, kind):
    pytest.importorskip("torchdata")
    from torchdata import nodes, stateful_dataloader

    recording, data = record(), torch.ones(3, 2, 4)
    loader = nodes.Loader(nodes.IterableWrapper(data))
    if kind == "stateful":
        loader = stateful_dataloader.StatefulDataLoader(data, batch_size=None)
    train(batch for _ in range(2) for batch in loader)
    telemetry = recording.finish()
    assert telemetry.step_values("step.items.samples") == [2] * 6
    assert (len(telemetry.named("data")), len(telemetry.named("epoch"))) == (6, 2)


def test_a_wait_for_rewards_after_the_batch_is_no_data_wait(record):
    recording = record()
    with ThreadPoolExecutor(1) as pool:
        train(
            batch * pool.submit(torch.ones, 1, 4).result() for batch in DataLoader(torch.ones(4, 4))
        )
    assert len(recording.finish().named("data")) == 4


def test_a_future_is_a_data_wait_only_if_it_gives_a_batch(record):
    recording = record()
    with ThreadPoolExecutor(1) as pool:
        data = (pool.submit(torch.ones, 2, 4).result() for _ in range(4))
        train(data, lambda: pool.submit(dict, loss=0.5).result())
    assert len(recording.finish().named("data")) == 3  # nothing has trained before the first


@pytest.mark.parametrize("rate", [0, 100])
def test_stack_samples_have_an_off_switch(record, rate):
    def places_after_training():
        train(DataLoader(torch.ones(10, 4)), lambda: time.sleep(0.03))
        return [place for span in recording.flush().spans for place in span.get("run.places") or ()]

    recording = record(stack_sample_rate=rate, clock=SYSTEM_CLOCK, trace_every=1)
    if rate:
        assert eventually(lambda: "time.sleep(0.03)" in str(places_after_training()))
    else:
        assert places_after_training() == []
