"""Jobs that hang or die in the usual ways, most of them under FSDP2: parting_job.py CASE

The fault is rank 1's and comes in step 6, unless its function says otherwise.
"""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

rank, AT = int(os.environ["RANK"]), 6


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, dropped=None):
        for index, layer in enumerate(self.layers):
            x = x if index == dropped else layer(x)
        return x.sum()


def build(sharded=True):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = Layers()
    for module in (*model.layers, model) if sharded else ():
        fully_shard(module)
    model = model if sharded else nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.SGD(model.parameters(), lr=0.001)


def train(after=lambda step, model: None, *, steps=12, sharded=True, loader=None):
    model, optimizer = build(sharded)
    for step, batch in enumerate(DataLoader(torch.ones(steps, 4)) if loader is None else loader):
        model(batch).backward()
        optimizer.step()
        if after(step, model) == "stop":
            break
    dist.barrier()


def at_fault(action, on=1):
    return lambda step, model: action(model) if (rank, step) == (on, AT) else None


def short_shard():
    train(steps=12 - 3 * rank)


def time_limit():
    train(at_fault(lambda model: "stop"))


def trainer_stops():
    import transformers

    class Patience(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **kwargs):
            control.should_training_stop |= (rank, state.global_step) == (1, AT)

    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (400, 8))]
    arguments = transformers.TrainingArguments(
        "checkpoints", save_strategy="no", use_cpu=True, ddp_backend="gloo", report_to=[]
    )
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Patience()]).train()


def last_stage_converges():
    """Only a pipeline's last stage sees the loss."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    layer = nn.Linear(4, 4)
    stage, optimizer = (
        PipelineStage(layer, rank, 2, torch.device("cpu")),
        torch.optim.SGD(layer.parameters()),
    )
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    for step, batch in enumerate(DataLoader(torch.ones(24, 4), 2)):
        schedule.step(target=batch) if rank else schedule.step(batch)
        optimizer.step()
        if (rank, step) == (1, AT):
            break


def short_shard_on_a_gpu():
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    for batch in DataLoader(torch.ones(12 - 3 * rank, 4)):
        model(batch.cuda()).sum().backward()
        optimizer.step()
        torch.cuda.synchronize()
    download()  # as if it were writing the results


def empty_batch():
    model, optimizer = build(sharded=False)
    for step, batch in enumerate(DataLoader(torch.ones(12, 4))):
        if (rank, step) == (1, AT):
            continue
        model(batch).backward()
        optimizer.step()
    dist.barrier()


def save_on_rank_0():
    train(at_fault(lambda model: dcp.save(model.state_dict(), checkpoint_id="saved"), on=0))


def lone_metric():
    def log_accuracy(model):
        dist.broadcast(torch.ones(1), src=0)

    train(at_fault(log_accuracy), sharded=False)


def layer_drop():
    model, optimizer = build()
    for step, batch in enumerate(DataLoader(torch.ones(12, 4))):
        model(batch, dropped=1 if (rank, step) == (1, AT) else None).backward()
        optimizer.step()
    dist.barrier()


def groups_in_another_order():
    """On three ranks. Rank 2 has its own order."""
    dist.init_process_group("gloo")
    for members in [[0, 2], [1, 2]][:: -1 if rank == 2 else 1]:
        group = dist.new_group(members)
        if members == [0, 2] and rank in members:
            dist.barrier(group)
    train()


def counts_devices():
    dist.init_process_group("gloo", rank=rank, world_size=4)


def ring_of_receives():
    """On three ranks."""
    dist.init_process_group("gloo")
    dist.recv(torch.ones(1), (rank - 1) % 3)
    dist.send(torch.ones(1), (rank + 1) % 3)


class Shards(torch.utils.data.IterableDataset):
    def __init__(self, fault):
        self.fault = fault

    def __iter__(self):
        for index in range(12):
            if (rank, index) == (1, AT):
                self.fault()
            yield torch.ones(4)


def download():
    time.sleep(3600)


def in_a_worker(fault):
    train(loader=DataLoader(Shards(fault), num_workers=1, multiprocessing_context="fork"))


def stuck_download():
    in_a_worker(download)


def killed_worker():
    def die():
        time.sleep(1)  # for the rank to take the batches that are ready
        os.kill(os.getpid(), signal.SIGKILL)

    in_a_worker(die)


def huge_tensor():
    train(at_fault(lambda model: torch.empty(1 << 50)))


def stuck_after_a_harmless_skip():
    """Rank 1 drops a batch early on, and is stuck for another reason."""
    model, optimizer = build(sharded=False)
    for step, batch in enumerate(DataLoader(torch.ones(12, 4))):
        if (rank, step) == (1, 5):
            continue
        if (rank, step) == (1, 9):
            download()
        model(batch).backward()
        optimizer.step()


def in_passes(usual, odd):
    model, optimizer = build()
    for step, batch in enumerate(DataLoader(torch.ones(12, 4))):
        for _ in range(odd if (rank, step) == (1, AT) else usual):
            model(batch).backward()
        dist.all_reduce(torch.ones(1))
        optimizer.step()


def one_pass_more():
    in_passes(2, 3)


def one_pass_fewer():
    in_passes(2, 1)


def error_behind_a_barrier():
    try:
        train(at_fault(lambda model: int("n/a, token=hunter2")), sharded=False)
    finally:
        dist.barrier()


def stuck_in_a_retry():
    """Its error has not ended the loop."""

    def fetch(model):
        try:
            int("n/a")
        except ValueError:
            download()

    train(at_fault(fetch), sharded=False)


def past_the_timeout(work):
    model, optimizer = build(sharded=False)
    impatient = dist.new_group(timeout=timedelta(seconds=8))
    for step, batch in enumerate(DataLoader(torch.ones(12, 4))):
        model(batch).backward()
        optimizer.step()
        if step == AT:
            work() if rank else dist.barrier(impatient)


def busy_past_the_timeout():
    def prepare():
        sum(word for _ in range(10**15) for word in range(9))

    past_the_timeout(prepare)


def stuck_past_the_timeout():
    past_the_timeout(download)


# These need a launcher.


def wrong_size():
    def reduce(step, model):
        dist.all_reduce(torch.ones(4096 if (rank, step) == (1, 30) else 4))

    train(reduce, steps=40, sharded=False)


def holds_the_gil():
    train(at_fault(lambda model: time.sleep(1.5) or ctypes.PyDLL(None).sleep(3600)), sharded=False)


def aborts_beside_a_stubborn_rank():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    build(sharded=False)
    os.abort() if rank == 1 else download()


def trains_on():
    train(lambda step, model: time.sleep(0.05) or print("step", step), steps=10_000, sharded=False)


def crashes_once():
    import torch_otel

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=2
    )
    torch_otel.set_step(4 * attempt)  # as from a checkpoint
    train(at_fault(lambda model: 1 / attempt), sharded=False)


globals()[sys.argv[1]]()
dist.destroy_process_group()
