"""What embeddings and autograd's nodes tell of a real loop, on a clock that only the loop moves."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, BATCH, LENGTH = 16, 3, 8


class Language(nn.Module):
    def __init__(self, spend=lambda: None, order="tokens first"):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 4), nn.Embedding(32, 4)
        self.spend, self.order = spend, order

    def forward(self, ids):
        places = torch.arange(ids.shape[1])[None]
        if self.order == "positions first":
            hidden = self.positions(places) + self.tokens(ids)
        elif self.order == "recomputed":
            hidden = checkpoint(self.tokens, ids, use_reentrant=False).square()
        else:
            hidden = self.tokens(ids) + self.positions(places.expand_as(ids))
        self.spend()
        return hidden


def ids(length=LENGTH):
    return torch.zeros(BATCH, length, dtype=torch.long)


def spent(telemetry):
    activities = "compute", "rollout", "evaluation", "other"
    found = {a: round(telemetry.total("pytorch.training.time", activity=a), 2) for a in activities}
    return {activity: seconds for activity, seconds in found.items() if seconds}


@pytest.mark.parametrize("order", ["tokens first", "positions first", "recomputed"])
@pytest.mark.parametrize("passes", [1, 2])
def test_tokens_are_counted_once_from_what_the_embedding_is_given(record, order, passes):
    recording, model = record(), Language(order=order)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        with torch.no_grad():
            model(ids())  # a teacher
        for _ in range(passes):
            model(ids()).sum().backward()
        optimizer.step()
    telemetry = recording.finish()
    assert telemetry.step_values("step.items.tokens") == [passes * BATCH * LENGTH] * 3
    assert telemetry.step_values("step.items.samples") == [passes * BATCH] * 3


@pytest.mark.parametrize(
    ("lengths", "every", "expected"),
    [
        ([5, 6, 7, 8, 9, 10], 1, {"compute": 4.0, "rollout": 44.0}),
        ([5, 1, 1, 1, 1, 1], 4, {"compute": 4.0, "rollout": 11.0}),
        ([5, 1, 1, 1, 1, 1], 40, {"compute": 4.0, "evaluation": 1.1}),
        ([5, 5, 5, 5, 5, 5], 1, {"compute": 48.0}),
    ],
    ids=["growing", "with a cache, now and then", "rarely", "a teacher"],
)
def test_generation_and_its_scoring_are_a_rollout(record, lengths, every, expected):
    recording = record()
    model = Language(lambda: recording.spend(0.1))
    optimizer = torch.optim.SGD(model.parameters())
    for step, batch in enumerate(torch.utils.data.DataLoader(ids().repeat(40, 1), BATCH), 1):
        if step % every == 0:
            with torch.no_grad():
                for length in lengths:
                    model(ids(length))
            recording.spend(0.5)
        model(batch).sum().backward()
        optimizer.step()
    assert spent(recording.finish()) == expected


def test_making_a_batch_by_hand_is_no_compute(record):
    recording = record()
    model = Language(lambda: recording.spend(0.1))
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(11):
        recording.spend(bool(step))
        model(ids()).sum().backward()
        optimizer.step()
    assert spent(recording.finish()) == {"compute": 1.1, "other": 10.0}


@pytest.mark.parametrize(("loss", "part"), [(torch.sum, "compute"), (lambda x: x / 2, "other")])
def test_what_follows_the_forward_pass_is_compute_only_if_it_makes_the_loss(
    record, lone_world, loss, part
):
    class Scalar(nn.Linear):
        def forward(self, x):
            return super().forward(x).mean()

    recording = record()
    lone_world()
    model = nn.parallel.DistributedDataParallel(Scalar(4, 1))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        output = model(torch.ones(4))
        recording.spend(1)
        loss(output).backward()
        optimizer.step()
    assert spent(recording.finish()) == {part: 3.0}
