"""DeepSpeed with ZeRO stage 2, accumulation and its own loader."""

import deepspeed
import planted
import torch

# Or DeepSpeed would compile its shared-memory all-reduce, which needs g++ and bypasses Gloo.
deepspeed.ops.__compatible_ops__.update(dict.fromkeys(deepspeed.ops.__compatible_ops__, False))
planted.slow_down()
torch.manual_seed(0)
torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    training_data=torch.utils.data.TensorDataset(torch.randn(512, 64, 128)),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
    },
)
for (batch,) in loader:
    engine.backward(engine(batch).square().mean())
    engine.step()
    if engine.global_steps == planted.STEPS:
        break
planted.tell(steps=engine.global_steps, samples=engine.global_samples)
planted.leave()
