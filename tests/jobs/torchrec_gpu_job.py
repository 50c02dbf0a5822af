"""Each of TorchRec's pipelines on a GPU, bare and then instrumented as a run named after it.

The model has no embedding table, since the tests' FBGEMM is its CPU build.
"""

import contextlib
import inspect
import sys

import torch
import torch.distributed as dist
from gpu_tools import calibrate, compute, counters
from scenarios import tell
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import experimental_pipelines, train_pipelines
from torchrec_job import DENSE, batches

import torch_otel

GPU = torch.device("cuda", 0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom, self.top = nn.Linear(DENSE, 4), nn.Linear(4, 1)

    def forward(self, batch):
        compute(0.02)
        loss = self.top(self.bottom(batch.dense)).sum()
        return loss, loss.detach()


def make(kind):
    if kind is train_pipelines.StagedTrainPipeline:
        copy = lambda batch: batch.to(GPU, non_blocking=True)  # noqa: E731
        return kind([train_pipelines.PipelineStage("copy", copy, torch.cuda.Stream())])
    model = DistributedModelParallel(Model().to(GPU), device=GPU)
    optimizer, options = torch.optim.SGD(model.parameters(), lr=0.1), {}
    if "site_fqn" in inspect.signature(kind).parameters:
        options["site_fqn"] = "bottom"
    if "PT2" in kind.__name__:
        options["compile_configs"] = train_pipelines.TorchCompileConfig(
            False, backend="eager", compile_on_iter=99
        )
    return kind(model.train("Eval" not in kind.__name__), optimizer, GPU, **options)


def run(kind):
    """How many steps it took, and how often the host waited."""
    pipeline, data, steps = make(kind), batches(0), 0
    before = counters().get("host_waits", 0)
    with contextlib.suppress(StopIteration):
        while pipeline.progress(data) is not None:
            steps += 1
    torch.cuda.synchronize()
    return steps, counters().get("host_waits", 0) - before


torch.cuda.set_device(GPU)
calibrate()
dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
found = {**vars(experimental_pipelines), **vars(train_pipelines)}
for name, kind in sorted(found.items(), key=lambda item: "CompAutograd" in item[0]):
    is_pipeline = inspect.isclass(kind) and issubclass(kind, train_pipelines.TrainPipeline)
    if not is_pipeline or inspect.isabstract(kind):
        continue
    try:
        bare = run(kind)
    except Exception as error:
        print(f"{name} fails without us: {error!r}"[:300], file=sys.stderr)
        continue
    torch_otel.instrument(run_id=name)
    tell("pipeline", [name, bare, run(kind)])
    torch_otel.uninstrument()
dist.destroy_process_group()
