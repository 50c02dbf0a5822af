"""torchtitan's own Trainer on its debug Llama: torchtitan_job.py fsdp|interleaved [slow]

It expects an accelerator, so the host stands in for the module that it asks about one.
"""

import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

import planted
import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

LENGTH = 64


def run_on_the_host():
    host = mock.Mock(**{"get_device_name.return_value": "cpu", "memory_stats.return_value": {}})
    host.current_device.return_value = 0
    host.get_device_properties.return_value.total_memory = 1 << 33
    utils.device_type, utils.device_module = "cpu", host
    utils.get_local_device = lambda: torch.device("cpu")
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda group=None, **_: barrier(group)
    FSDPModule.set_gradient_divide_factor = lambda *_: None  # Gloo can't scale as it sums


def write_assets(folder):
    (folder / "text").mkdir(parents=True)
    planted.word_tokenizer(2000).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    draw = random.Random(0)
    texts = (" ".join(str(draw.randrange(2000)) for _ in range(200)) for _ in range(400))
    (folder / "text/train.json").write_text("\n".join(json.dumps({"text": t}) for t in texts))


def configured(assets):
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    llama3.get_attention_config = lambda _: ScaledDotProductAttention.Config()  # needs no Triton
    config = llama3_debugmodel()
    config.hf_assets_path, config.dataloader.dataset_path = str(assets), str(assets / "text")
    training = config.training
    training.steps, training.seq_len, training.local_batch_size = planted.STEPS, LENGTH, 4
    training.disable_cuda_graphs, training.mixed_precision_param = True, "float32"
    if sys.argv[1] == "interleaved":
        config.parallelism.pipeline_parallel_degree = 2
    return config


run_on_the_host()
planted.slow_down()
write_assets(assets := Path(f"assets{os.environ['RANK']}"))
trainer = configured(assets).build()
trainer.train()
tokens = trainer.ntokens_seen * (2 if sys.argv[1] == "fsdp" else 1)
planted.tell(steps=trainer.step, samples=tokens // LENGTH, tokens=tokens)
trainer.close()
planted.leave()
