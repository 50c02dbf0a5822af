"""A small DLRM-like TorchRec job on CPU, with no instrumentation.

torchrun --nproc-per-node 2 torchrec_job.py
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.streamable import Pipelineable

STEPS, BATCH, TABLES, ROWS, DIM, DENSE, IDS = 6, 32, 4, 1000, 16, 8, 3
FEATURES = [f"f{i}" for i in range(TABLES)]
CPU = torch.device("cpu")


@dataclass
class Batch(Pipelineable):
    dense: torch.Tensor
    sparse: KeyedJaggedTensor
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        parts = (self.dense, self.sparse, self.labels)
        return Batch(*(p.to(device, non_blocking=non_blocking) for p in parts))

    def record_stream(self, stream):
        for part in (self.dense, self.sparse, self.labels):
            part.record_stream(stream)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(
                name=f"t_{f}", num_embeddings=ROWS, embedding_dim=DIM, feature_names=[f]
            )
            for f in FEATURES
        ]
        self.ebc = EmbeddingBagCollection(tables=tables, device=torch.device("meta"))
        self.bottom = nn.Sequential(nn.Linear(DENSE, DIM), nn.ReLU())
        self.top = nn.Linear(DIM * (TABLES + 1), 1)

    def forward(self, batch):
        joined = torch.cat([self.bottom(batch.dense), self.ebc(batch.sparse).values()], dim=1)
        loss = nn.functional.binary_cross_entropy_with_logits(
            self.top(joined).squeeze(1), batch.labels
        )
        return loss, loss.detach()  # (what to differentiate, what progress() returns)


def batches(rank, count=STEPS):
    rng = torch.Generator().manual_seed(100 + rank)
    for _ in range(count):
        dense = torch.randn(BATCH, DENSE, generator=rng)
        sparse = KeyedJaggedTensor(
            keys=FEATURES,
            values=torch.randint(ROWS, (TABLES * BATCH * IDS,), generator=rng),
            lengths=torch.full((TABLES * BATCH,), IDS, dtype=torch.int32),
        )
        yield Batch(dense, sparse, (dense[:, 0] > 0).float())


def build(constraints=None):
    torch.manual_seed(0)
    model = Model()
    sharders = [EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1})]
    topology = Topology(world_size=dist.get_world_size(), compute_device="cpu")
    planner = EmbeddingShardingPlanner(topology=topology, batch_size=BATCH, constraints=constraints)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    sharded = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
    return sharded, torch.optim.SGD(sharded.parameters(), lr=0.1), plan


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model, optimizer, plan = build()
    pipeline = TrainPipelineSparseDist(model, optimizer, CPU)
    data, steps = batches(rank), 0
    while True:
        try:
            loss = pipeline.progress(data)
        except StopIteration:
            break
        steps += 1
    kinds = sorted({p.sharding_type for p in plan.plan["ebc"].values()})
    print(
        f"rank={rank} steps={steps} sharding={kinds} final_loss={loss.item():.8f}\n",
        end="",
        flush=True,
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
