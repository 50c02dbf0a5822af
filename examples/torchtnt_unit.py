"""TorchTNT, with no callback: torch-otel run -- python torchtnt_unit.py"""

import torch
from torchtnt.framework import TrainUnit, train


class Unit(TrainUnit):
    def __init__(self):
        super().__init__()
        self.module = torch.nn.Linear(64, 1)
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr=0.01)

    def train_step(self, state, data):
        self.optimizer.zero_grad()
        self.module(data).square().mean().backward()
        self.optimizer.step()


train(Unit(), torch.utils.data.DataLoader(torch.randn(160, 64), batch_size=32), max_epochs=2)
