"""Ray Train's TorchTrainer with two workers. Ray looks for a public address, so it needs a network of its own."""

import os
import tempfile

import planted
import ray
import ray.train.torch
import torch

BATCH = 8


def train(config):
    planted.slow_down(config["is_slow"])
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
    model, optimizer = ray.train.torch.prepare_model(layers), torch.optim.AdamW(layers.parameters())
    data = torch.randn(2 * BATCH * planted.STEPS, 64, 128)
    for batch in ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(data, BATCH)):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    ray.train.report({})


with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short_path:
    ray.init(
        num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=short_path
    )
    ray.cloudpickle.register_pickle_by_value(planted)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"is_slow": planted.IS_SLOW},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
    ).fit()
    ray.shutdown()
planted.tell(steps=planted.STEPS, samples=2 * BATCH * planted.STEPS)
