"""Megatron-Core's GPT, schedule and gradient buffers on the simulated GPU: megatron_job.py data|pipeline [slow]

The simulator computes nothing, so each layer is given a kernel that only takes time.
"""

import os
import sys

import planted
import torch
from megatron.core import distributed, parallel_state, pipeline_parallel, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

LENGTH, BATCH, MICROBATCHES, STAGES = 32, 2, 4, 2 if sys.argv[1] == "pipeline" else 1


def occupy_device(seconds):
    torch.cuda._sleep(int(seconds * 1e9))


def take_time(layer, inputs, output):
    occupy_device(0.01)
    output.register_hook(lambda gradient: occupy_device(0.02))


def forward(batches, model):
    ids = next(batches).cuda()
    positions = torch.arange(LENGTH, device="cuda").expand_as(ids)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    return model(ids, positions, future, labels=ids), lambda losses: (losses.mean(), {})


planted.slow_down(wait=occupy_device)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel(pipeline_model_parallel_size=STAGES)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2 * STAGES,
    hidden_size=32,
    num_attention_heads=2,
    pipeline_model_parallel_size=STAGES,
    pipeline_dtype=torch.float32,
    use_cpu_initialization=True,
    add_bias_linear=False,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    finalize_model_grads_func=distributed.finalize_model_grads,
)
gpt = GPTModel(
    config,
    gpt_layer_specs.get_gpt_layer_local_spec(),
    vocab_size=256,
    max_sequence_length=LENGTH,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
).cuda()
for layer in gpt.decoder.layers:
    layer.pre_mlp_layernorm.register_forward_hook(take_time)
model = distributed.DistributedDataParallel(
    config, distributed.DistributedDataParallelConfig(), gpt
)
optimizer = torch.optim.AdamW(model.parameters())
own = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
rows = torch.randint(256, (planted.STEPS * MICROBATCHES * BATCH, LENGTH), generator=own)
batches = iter(torch.utils.data.DataLoader(rows, BATCH))
for _ in range(planted.STEPS):
    model.zero_grad_buffer()
    pipeline_parallel.get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=batches,
        model=model,
        num_microbatches=MICROBATCHES,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    for parameter in model.parameters():
        parameter.grad = parameter.main_grad
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.synchronize()
samples = len(rows) * parallel_state.get_data_parallel_world_size()
planted.tell(steps=planted.STEPS, samples=samples, tokens=samples * LENGTH)
planted.leave()
