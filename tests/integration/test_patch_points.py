"""Every patched callable looks as it did."""

import importlib
import importlib.util
import sys
from types import FunctionType, ModuleType

import pytest

import torch_otel
from tests.support.looks import looks
from torch_otel.lifecycle import session

LIBRARIES = [
    "accelerate",
    "concurrent.futures",
    "deepspeed",
    "lightning",
    "multiprocessing.queues",
    "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "queue",
    "safetensors.torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.run",
    "torch.distributed.tensor.parallel",
    "torchdata.nodes",
    "torchdata.stateful_dataloader",
    "torchrec.distributed.train_pipeline",
    "torchtnt.framework",
    "transformers.trainer",
]


def everything():
    """By owner and name, what each module and class of those libraries holds, and its code."""
    roots = {name.partition(".")[0] for name in LIBRARIES}
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in roots and issubclass(type(module), ModuleType)
    ]
    classes = {
        id(v): v for m in modules for v in list(vars(m).values()) if issubclass(type(v), type)
    }
    return {
        (id(owner), name): (owner, value, value.__code__ if type(value) is FunctionType else None)
        for owner in (*modules, *classes.values())
        for name, value in list(vars(owner).items())
    }


def test_every_patch_point_looks_as_it_did(record):
    for name in LIBRARIES:
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    before = everything()
    record()
    labels = {label for user in session.current.users for label in user.patches.applied}
    labels |= set(session.current.runtime.patches.applied)
    changed = [
        (owner, name)
        for (key, name), (owner, *now) in everything().items()
        if not name.startswith("__torch_otel_")
        and any(a is not b for a, b in zip(now, before.get((key, name), [0] * 3)[1:], strict=True))
        and "instrumentation" not in getattr(owner, "__module__", owner.__name__)
        and callable(getattr(owner, name))
        and name != "randrange"  # the SDK's own import, which we point away from the job's stream
    ]
    patched = [looks(getattr(owner, name)) for owner, name in changed]
    torch_otel.uninstrument()
    differences = {
        f"{owner.__name__}.{name}: {look}": (then[look], now)
        for (owner, name), then in zip(changed, patched, strict=True)
        for look, now in looks(getattr(owner, name)).items()
        if then[look] != now
    }
    assert differences == {}
    names = {name for _, name in changed}
    assert {label for label in labels if label.rpartition(".")[2] not in names} <= {
        "Optimizer.step hooks",
        "ProcessGroup hooks",
        "NVML",
        "wait_counter_values",
        *(label for label in labels if "::" in label),  # the dispatcher's kernels
    }
    assert len(changed) > 60


def test_a_scripts_own_subclass_can_be_sent_by_value_as_ray_does(job):
    pytest.importorskip("torchtnt")
    code = """
import cloudpickle
from torchtnt.framework import TrainUnit
class Unit(TrainUnit):
    def train_step(self, state, data): pass
    def get_next_train_batch(self, state, data_iter): return next(data_iter) + 1
assert hasattr(Unit.get_next_train_batch, "__wrapped__")
data = cloudpickle.dumps(Unit)
assert b"torch_otel.capture.patching.observing" not in data
del Unit
assert cloudpickle.loads(cloudpickle.dumps(cloudpickle.loads(data).get_next_train_batch))(0, 0, iter([1])) == 2
"""
    job.fork("-c", code, instrument=True).wait()
