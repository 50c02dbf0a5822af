"""Jobs with no bad rank that waste time in known ways: waste_job.py [--seed N] CASE[:fixed]...

Compute is sleep, and the seed draws how long it and the waste take. `:fixed` is the same job without
its waste. Each rank tells its own stopwatch's wall time, and the seconds that it saw wasted.
"""

import argparse
import contextlib
import gc
import io
import os
import queue
import random
import threading
import time
from collections import Counter

import torch
import torch.distributed as dist
from scenarios import tell
from torch import nn
from torch.utils.data import DataLoader

import torch_otel


class Model(nn.Module):
    def __init__(self, spare_weights=1):
        super().__init__()
        self.head, self.spare = nn.Linear(8, 2), nn.Parameter(torch.zeros(spare_weights))

    def forward(self, x, work):
        work()
        return self.head(x).sum() + self.spare[0]


class Reviews(torch.utils.data.Dataset):
    def __init__(self, length, load):
        self.length, self.load = length, load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.load()
        return torch.ones(8)


class Trial:
    """One case on one rank."""

    def __init__(self, options, fixed):
        draw = random.Random(options.seed)
        self.options, self.steps, self.fixed, self.rank = (
            options,
            options.steps,
            fixed,
            dist.get_rank(),
        )
        self.work = draw.uniform(0.03, 0.06)
        self.waste = 0.0 if fixed else self.work * draw.uniform(0.4, 1.5)
        """For each step."""
        self.stopwatch, self.began, self.ended = Counter(), None, None

    @contextlib.contextmanager
    def timing(self, part):
        start = time.perf_counter()
        yield
        self.stopwatch[part] += time.perf_counter() - start

    def wait(self, part, seconds):
        with self.timing(part):
            time.sleep(seconds)

    def compute(self):
        self.wait("compute", self.work)

    def build(self, model=None):
        self.model = nn.parallel.DistributedDataParallel(model or Model())
        self.optimizer = torch.optim.SGD(self.model.module.head.parameters(), lr=0.01)
        return self

    def batches(self):
        return DataLoader(torch.ones(4 * self.steps, 8), 4)

    def marked(self):
        if self.options.traceml:
            import traceml_ai

            return traceml_ai.trace_step(self.model)
        return contextlib.nullcontext()

    def step(self, batch, work=None):
        with self.marked():
            self.model(batch, work or self.compute).backward()
            self.optimizer.step()
        self.ended = time.perf_counter()
        self.model.zero_grad()

    def own_loader(self, batches):
        """TraceML sees only torch's DataLoader by itself."""
        if self.options.traceml:
            import traceml_ai

            return traceml_ai.wrap_dataloader_fetch(batches)
        return batches

    def start(self):
        dist.barrier()
        self.began = time.perf_counter()

    def train(self, batches=None, after=lambda step: None, work=lambda step: None):
        self.start()
        for step, batch in enumerate(batches or self.batches()):
            self.step(batch, work(step))
            if step < self.steps - 1:
                after(step)


def every(period, action):
    return lambda step: step % period == period // 2 and action()


def slow_dataset(t):
    t.build().train(DataLoader(Reviews(4 * t.steps, lambda: t.wait("data", t.waste / 4)), 4))


def slow_torchdata(t):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Reviews(t.steps, lambda: t.wait("data", t.waste)), 1)
    t.build().train(t.own_loader(batch for batch in loader))


def slow_prefetcher(t, keeps_time=False):
    ready, period = queue.Queue(2), t.waste and t.waste + t.work

    def fill():
        for step in range(t.steps):
            late = time.perf_counter() - (t.began + step * period) if keeps_time else 0
            time.sleep(max(period - late, 0))
            ready.put({"features": torch.ones(4, 8)})

    def prefetched():
        threading.Thread(target=fill, daemon=True).start()
        for _ in range(t.steps):
            with t.timing("data"):
                batch = ready.get()
            yield batch["features"]

    t.build().train(t.own_loader(prefetched()))


def steady_prefetcher(t):
    """Sleeps that overrun don't add up, so no rank falls behind another on a busy host."""
    slow_prefetcher(t, keeps_time=True)


def restarted_workers(t):
    start_up = 8 * t.work
    loader = DataLoader(
        torch.ones(t.steps, 8),
        4,
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: time.sleep(start_up),
        persistent_workers=t.fixed,
    )
    t.build().train(batch for _ in range(4) for batch in loader)


def slow_disk(t):
    class Disk(io.RawIOBase):
        def write(self, data):
            time.sleep(0 if self.tell() else 8 * t.waste)
            self.tell = lambda: 1
            return len(data)

        def tell(self):
            return 0

    def save():
        if t.rank == 0:
            with t.timing("checkpoint"):
                torch.save(t.model.state_dict(), Disk())

    t.build().train(after=every(8, save))


def evaluation_on_rank_0(t):
    @torch.no_grad()
    def validate():
        if t.rank == 0:
            with t.timing("evaluation"):
                t.model.eval()
                t.model.module(torch.ones(4, 8), lambda: time.sleep(6 * t.waste))
                t.model.train()

    t.build().train(after=every(6, validate))


def evaluation_by_loader(t):
    def validate():
        with t.timing("evaluation"), torch.inference_mode():
            for batch in DataLoader(torch.ones(20, 8), 4):
                t.model.module(batch, lambda: time.sleep(t.waste))

    t.build().train(after=every(5, validate))


def full_collections(t):
    def collect():
        with t.timing("gc"):
            gc.collect(0 if t.fixed else 2)

    gc.unfreeze()  # a forked rank starts with torch's objects frozen
    t.build().train(after=every(4, collect))


def changing_shapes(t):
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 256

    @torch.compile(backend="aot_eager", dynamic=False)
    def normalize(lengths):
        return (lengths - lengths.mean()).softmax(0).cumsum(0)

    def work(step):
        def run():
            with t.timing("compilation"):
                normalize(torch.ones(2 if t.fixed else 2 + step))
            t.compute()

        return run

    normalize(torch.ones(2))
    t.build().train(work=work)


def large_gradients(t):
    t.build(Model(12_000_000))
    if t.fixed:
        t.model.register_comm_hook(None, keep_local)
    t.train()


def keep_local(state, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def no_sync_left_out(t):
    t.build(Model(4_000_000)).start()
    for batch in t.batches():
        with t.marked():
            for last in (False, False, True):
                with t.model.no_sync() if t.fixed and not last else contextlib.nullcontext():
                    t.model(batch, lambda: time.sleep(t.work / 8)).backward()
            t.optimizer.step()
        t.ended = time.perf_counter()
        t.model.zero_grad()


def uneven_lengths(t):
    longest = random.Random(t.options.seed)
    spread = 0 if t.fixed else 0.8

    def work(step):
        sign = 1 if longest.randrange(dist.get_world_size()) == t.rank else -1
        return lambda: t.wait("compute", t.work * (1 + sign * spread))

    t.build().train(work=work)


def too_many_threads(t):
    torch.set_num_threads(1 if t.fixed else len(os.sched_getaffinity(0)))
    square = torch.ones(160, 160)

    def work():
        for _ in range(40):
            square @ square

    t.build().train(work=lambda step: work)
    torch.set_num_threads(1)


def slower_later(t):
    def work(step):
        return lambda: t.wait("compute", t.work + t.waste * (step >= 0.6 * t.steps))

    t.build().train(work=work)


def leak(t):
    kept = []
    t.build().train(
        after=lambda step: kept.append(torch.ones(1 if t.fixed else 50_000_000 // t.steps))
    )


def slow_logging(t):
    def upload_metrics(step):
        with t.timing("other"):
            time.sleep(t.waste)

    t.build().train(after=upload_metrics)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--traceml", action="store_true", help="mark the steps for TraceML")
    options = parser.parse_args()
    if options.traceml:
        import traceml_ai

        traceml_ai.init(mode="auto")
    dist.init_process_group("gloo")
    gc.collect()  # on some versions the imports leave a full collection due, in the first case
    for case in options.cases:
        name, _, fixed = case.partition(":")
        if not options.traceml:
            torch_otel.instrument(run_id=case.replace(":", "_"))
        trial = Trial(options, bool(fixed))
        globals()[name](trial)
        tell(case, {"wall": trial.ended - trial.began, **trial.stopwatch})
        torch_otel.uninstrument()
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
