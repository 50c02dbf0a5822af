"""A loader's worker raises."""

import torch


def decode(batch):
    raise OSError("corrupt jpeg")


torch.save(1, "awake")
loader = torch.utils.data.DataLoader(
    [1], collate_fn=decode, num_workers=1, multiprocessing_context="fork"
)
list(loader)
