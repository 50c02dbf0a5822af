"""Fifty short epochs, each of which forks four loader workers."""

import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(
    torch.ones(8, 4), 2, num_workers=4, multiprocessing_context="fork"
)
for _ in range(50):
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
