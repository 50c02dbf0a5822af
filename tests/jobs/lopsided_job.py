"""TorchRec with one table that has far more lookups than the rest: lopsided_job.py [SHARDING]"""

import sys

import torch
import torch.distributed as dist
import torchrec_job
from scenarios import tell
from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner import ParameterConstraints
from torchrec_job import BATCH, FEATURES, ROWS, Batch

IDS = {feature: 20_000 if feature == "f2" else 1 for feature in FEATURES}
SHARDING = sys.argv[1:] or ["table_wise"]

dist.init_process_group("gloo")
model, optimizer, plan = torchrec_job.build(
    {
        f"t_{feature}": ParameterConstraints(sharding_types=SHARDING, pooling_factors=[ids])
        for feature, ids in IDS.items()
    }
)
lengths = torch.tensor(list(IDS.values()), dtype=torch.int32).repeat_interleave(BATCH)
sparse = KeyedJaggedTensor(FEATURES, torch.randint(ROWS, (int(lengths.sum()),)), lengths=lengths)
for batch in torchrec_job.batches(dist.get_rank(), 16):
    model(Batch(batch.dense, sparse, batch.labels))[0].backward()
    optimizer.step()
tell("holders", plan.plan["ebc"]["t_f2"].ranks)
dist.barrier()
dist.destroy_process_group()
