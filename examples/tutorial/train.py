"""The job of docs/tutorial.md. Sleeps stand in for a remote store and a GPU, so it runs anywhere."""

import argparse
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Photos(Dataset):
    def __len__(self):
        return 960

    def __getitem__(self, index):
        return download(index)


def download(index):
    time.sleep(0.006)
    return torch.rand(64)


class Model(torch.nn.Linear):
    def forward(self, photos):
        time.sleep(0.05)
        return super().forward(photos)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    model, photos = DistributedDataParallel(Model(64, 1)), Photos()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(photos, 8, sampler=DistributedSampler(photos), num_workers=options.workers)
    for _ in range(options.epochs):
        for batch in loader:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()
