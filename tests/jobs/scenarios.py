"""Lets one launch run many scenarios, each as a run of its own that is named after it."""

import json
import os
import sys
import traceback

import torch.distributed as dist

import torch_otel


def tell(key, value):
    line = json.dumps([int(os.environ.get("RANK", 0)), key, value])
    os.write(1, f"\nTOLD {line}\n".encode())


def run_all(scenarios, *, also_bare=(), **settings):
    """Those in `also_bare` run first without us, so that their results can be compared."""
    dist.init_process_group("gloo")
    for scenario in scenarios:
        name = scenario.__name__
        try:
            if scenario in also_bare:
                tell(f"{name}.bare", scenario(dist.get_rank()))
            torch_otel.instrument(run_id=name, **{"trace_every": 1} | settings)
            tell(name, scenario(dist.get_rank()))
        except Exception:
            traceback.print_exc()
            sys.exit(f"{name} failed")
        torch_otel.uninstrument()
        dist.barrier()
    dist.destroy_process_group()
