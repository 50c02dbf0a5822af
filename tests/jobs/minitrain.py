"""The library that examples/third_party instruments."""

import time

import torch


class Trainer:
    def __init__(self, rate):
        self.rate, self.batches = rate, iter(torch.ones(3, 5, 2))
        self.weight = torch.ones(2, requires_grad=True)

    def next_batch(self):
        time.sleep(0.02)
        return next(self.batches)

    def score(self, batch):
        return (batch @ self.weight).sum()

    def step(self):
        self.score(self.next_batch()).backward()

    def fit(self):
        try:
            while True:
                self.step()
        except StopIteration:
            return
