"""Trains, and tells all that it can observe. It knows nothing of us, unless told `instrument`."""

import argparse
import builtins
import collections.abc
import gc
import inspect
import json
import logging
import multiprocessing
import os
import pickle
import queue
import random
import re
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from opentelemetry import trace
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(add_help=False)
parser.add_argument("--config")
parser.add_argument("--instrument", action="store_true")
options, others = parser.parse_known_args()
seen, ran = {}, []
shown = seen["warnings"] = []
warnings.showwarning = lambda message, kind, file, line, *_: shown.append(
    [str(message), file, line]
)
warnings.warn("before anything")  # noqa: B028


def spy(kind):
    """Notes each use of the class's methods and missing attributes."""

    def noting(name, function):
        return lambda *args, **kwargs: ran.append(name) or function(*args, **kwargs)

    for name, member in list(vars(kind).items()):
        label = f"{kind.__name__}.{name}"
        if inspect.isfunction(member):
            setattr(kind, name, noting(label, member))
    return kind


class Noted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        ran.append(f"Noted.{function.__name__}")
        return super().__torch_function__(function, types, args, kwargs)

    @property
    def is_cpu(self):
        ran.append("Noted.is_cpu")
        return True


class FunctionMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        ran.append(f"function {function.__name__}")
        return function(*args, **kwargs or {})


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        ran.append(f"operator {function}")
        return function(*args, **kwargs or {})


@spy
class Augmented(collections.abc.Mapping):
    def __init__(self, rows):
        self.rows = torch.stack(rows).as_subclass(Noted)

    def __getitem__(self, key):
        return self.rows + torch.randn_like(self.rows)

    def __iter__(self):
        return iter(["x"])

    def __len__(self):
        return 1

    @property
    def __class__(self):
        ran.append("Augmented.__class__")
        return Augmented


@spy
class Loose:
    """As the configuration objects that make up any attribute that they are asked for."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Loose())

    def __bool__(self):
        return True


@spy
class Model(nn.Linear):
    def named_modules(self, *args, **kwargs):
        return nn.Linear.named_modules(self, *args, **kwargs)

    def parameters(self, *args, **kwargs):
        return nn.Linear.parameters(self, *args, **kwargs)

    def __getattr__(self, name):
        return nn.Linear.__getattr__(self, name)


@spy
class Empty(Exception):
    def __len__(self):
        return 0

    def __str__(self):
        return "empty"

    def __getattribute__(self, name):
        return Exception.__getattribute__(self, name)


def refuse(rows):
    raise Empty


def fail_in_backward():
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(refuse)
    weight.sum().backward()


def global_state():
    signals = [each for each in signal.valid_signals() if each < signal.SIGRTMIN]
    mask = os.umask(0)
    os.umask(mask)
    return {
        "filters": repr(warnings.filters),
        # Torch 2.8 adds a temporary folder, with a random name.
        "path": [re.sub(r"/tmp\w{8}$", "/temporary", each) for each in sys.path],
        "hooks": [each.__qualname__ for each in (sys.excepthook, threading.excepthook, __import__)],
        "builtins": sorted(vars(builtins)),
        "tracing": [sys.gettrace(), sys.getprofile(), sys.getswitchinterval()],
        "gc": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()],
        "signals": [str(signal.getsignal(each)) for each in signals],
        "logging": [logging.root.level, len(logging.root.handlers)],
        "start method": multiprocessing.get_start_method(allow_none=True),
        "umask": mask,
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), torch.cuda.is_initialized()],
        "modules": sorted(name for name in sys.modules if name.startswith(("torch.", "numpy"))),
        "variables": sorted(
            name for name in os.environ if "OTEL_" not in name and name != "PYTHONPATH"
        ),
        "draws": [random.random(), numpy.random.rand(), torch.rand(1).item()],
    }


random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
held = torch.load
if options.instrument:
    import torch_otel

    torch_otel.instrument()
seen["arguments"] = [options.config, others]
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Model(4, 1))
optimizer, ready = torch.optim.Adam(model.parameters()), queue.Queue()
with ThreadPoolExecutor(1) as pool, FunctionMode(), DispatchMode():
    for batch in DataLoader(torch.ones(24, 4), 2, True, collate_fn=Augmented):
        warnings.warn("in every step")  # noqa: B028
        with trace.get_tracer("job").start_as_current_span("step"):
            loss = model(batch["x"]).sum()
        loss.backward()
        optimizer.step()
        ready.put(Loose())
        ready.get(), pool.submit(Loose).result()
        dist.all_reduce(loss.detach())
        dist.group.WORLD.allreduce([loss.detach()]).wait()
        functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item()
        model.eval().train()
        time.sleep(0.12)  # so that our thread does its work in the midst of the job's
        for fail in (lambda: next(iter(DataLoader([1], collate_fn=refuse))), fail_in_backward):
            try:
                fail()
            except Empty as error:
                seen["error"] = [type(error).__name__, error.args, error.__context__]
path = f"saved-{dist.get_rank()}"
torch.save(Loose(), path)
has_it = "weights_only" in torch.load.__code__.co_varnames
seen["resumed"] = vars(held(path, weights_only=False) if has_it else held(path))
seen["pickles"] = [pickle.dumps(each).hex() for each in (held, torch.load, dist.new_group)]
seen["weights"] = model.module.weight.tolist()
seen["state"], seen["ran"] = global_state(), ran
os.write(1, f"\nTOLD {json.dumps([dist.get_rank(), 'seen', seen])}\n".encode())
dist.destroy_process_group()
