"""TorchRec: torch-otel run -- torchrun --nproc-per-node 2 torchrec_pipeline.py"""

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import TrainPipelineBase

FEATURES, CPU = ["user", "item"], torch.device("cpu")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(
                name=name, num_embeddings=10_000, embedding_dim=16, feature_names=[name]
            )
            for name in FEATURES
        ]
        self.embeddings = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.score = torch.nn.Linear(32, 1)

    def forward(self, batch):
        loss = self.score(self.embeddings(batch).values()).square().mean()
        return loss, loss.detach()


def batches():
    for _ in range(10):
        ids, lengths = torch.randint(10_000, (64,)), torch.ones(64, dtype=torch.int32)
        yield KeyedJaggedTensor(FEATURES, ids, lengths=lengths)


dist.init_process_group("gloo")
model = DistributedModelParallel(Model(), device=CPU)  # this runs the planner
pipeline = TrainPipelineBase(model, torch.optim.SGD(model.parameters(), lr=0.1), CPU)
data = batches()
for _ in range(10):
    pipeline.progress(data)
dist.barrier()
dist.destroy_process_group()
