"""Exit with work in flight, with and without us: python -m benchmarks.exits [RUNS]"""

import functools
import os
import random
import sys
import tempfile
import time
from collections import Counter

import torch
import torch.distributed as dist

import torch_otel
from benchmarks import forking


def job(instrumented, destroy, lag):
    if instrumented:
        torch_otel.instrument()
    dist.init_process_group("gloo")
    dist.barrier()
    time.sleep(lag * dist.get_rank())
    for _ in range(4):
        dist.all_reduce(torch.ones(2**18), async_op=True)
    if destroy:
        dist.destroy_process_group()


def main(runs):
    folder = tempfile.mkdtemp()  # not a context manager, which each child would also leave
    for destroy in (False, True):
        outcomes = {False: Counter(), True: Counter()}
        for run in range(runs):
            lag = random.Random(run).uniform(0, 2)  # past our wait, into the shutdown
            for instrumented, counts in outcomes.items():
                main = functools.partial(job, instrumented, destroy, lag)
                statuses = forking.wait(
                    forking.start_ranks(2, main, os.devnull, output_dir=folder), 20
                )
                counts["hung" if None in statuses else "aborted" if any(statuses) else "clean"] += 1
        for instrumented, counts in outcomes.items():
            print(f"destroy_process_group={destroy}, torch-otel={instrumented}: {dict(counts)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
