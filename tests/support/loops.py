"""Small training loops, for tests in the test's own process."""

import torch
from torch import nn
from torch.utils.data import DataLoader


def train(data, model=None, between=lambda model: None):
    model = nn.Linear(4, 1) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in data:
        model(batch).sum().backward()
        optimizer.step()
        between(model)


def loader(samples=10, batch=4):
    return DataLoader(torch.ones(samples, 4), batch)


def one_ahead(data):
    iterator = iter(data)
    ready = next(iterator)
    for upcoming in iterator:
        yield ready
        ready = upcoming
    yield ready
