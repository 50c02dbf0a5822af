"""Every way to wait on a GPU, on two ranks: gpu_scenarios.py BACKEND bare|instrumented|exact [NAME...]

Each scenario is a run of its own that is named after it, and tells what the simulator counted.
"""

import contextlib
import gc
import os
import sys
import threading
import time
from pathlib import Path

import gpu_tools
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from gpu_tools import calibrate, counters, tell_counters
from torch import nn
from torch.utils.data import DataLoader

import torch_otel
from torch_otel.capture.device import clock as device_clock

FORWARD, BACKWARD, LATE, STEPS = 0.02, 0.03, 0.04, 6
# Where the host paces the device, its own delays show, so all times are this much longer.
STRETCH = 3
SCENARIOS = {}


def scenario(paced_by_host=False, in_real_time=False, **settings):
    """With no need of `in_real_time`, the `exact` way gives it an instant host: see the simulator's README."""

    def add(function):
        stretch = STRETCH if paced_by_host else 1
        SCENARIOS[function.__name__] = function, stretch, in_real_time, settings
        return function

    return add


def compute(seconds):
    gpu_tools.compute(seconds * stretch)


def sleep(seconds):
    time.sleep(seconds * stretch)


def ones(size=4):
    return torch.ones(size, device="cuda")


class Learner:
    def __init__(self, forward=FORWARD, backward=BACKWARD):
        self.forward, self.weight = forward, ones(1).requires_grad_()
        self.weight.register_hook(lambda _: compute(backward))
        self.optimizer = torch.optim.SGD([self.weight], lr=0.1)

    def passes(self):
        compute(self.forward)
        (self.weight * self.weight).sum().backward()

    def train(self, communicate=lambda: None, steps=STEPS, loader=None):
        """The host never waits, so it ends many steps ahead of the device."""
        for _ in loader or DataLoader(torch.ones(steps)):
            self.passes()
            communicate()
            self.optimizer.step()


def late(communicate):
    """Rank 1's stream gets there `LATE` after rank 0's, though its host is as prompt."""
    communicate()  # which may set up a communicator
    learner = Learner()
    # `Work.wait` may skip the stream's wait for a call that is over, so the host must stay ahead.
    stays_ahead = "SIMULATED_GPU_INSTANT_HOST" in os.environ and stretch == 1
    with gpu_tools.held() if stays_ahead else contextlib.nullcontext():
        learner.train(lambda: (compute(LATE * rank), communicate()))


@scenario()
def synchronous():
    late(lambda: dist.all_reduce(ones()))


@scenario()
def work_wait():
    late(lambda: dist.all_reduce(ones(), async_op=True).wait())


@scenario()
def wait_tensor():
    late(lambda: functional.all_reduce(ones(), "sum", dist.group.WORLD).wait())


@scenario()
def transfer():
    late(lambda: dist.send(ones(), 0) if rank else dist.recv(ones(), 1))


@scenario()
def batch():
    def exchange():
        both = [dist.P2POp(each, ones(), 1 - rank) for each in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(both):
            work.wait()

    late(exchange)


@scenario()
def coalesced():
    def reduce_two():
        with dist._coalescing_manager(async_ops=True) as manager:
            dist.all_reduce(ones())
            dist.all_reduce(ones(8))
        manager.wait()

    late(reduce_two)


@scenario()
def side_stream():
    def reduce_aside(stream=torch.cuda.Stream()):  # noqa: B008
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            dist.all_reduce(ones())
        torch.cuda.current_stream().wait_stream(stream)

    late(reduce_aside)


@scenario()
def work_wait_on_a_side_stream():
    def reduce_aside(stream=torch.cuda.Stream()):  # noqa: B008
        work = dist.all_reduce(ones(), async_op=True)
        with torch.cuda.stream(stream):
            work.wait()
        stream.record_event().wait()

    late(reduce_aside)


def reduce_aside_then(wait):
    stream = torch.cuda.Stream()

    def communicate():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            dist.all_reduce(ones())
        wait(stream)

    late(communicate)


@scenario(paced_by_host=True)
def host_waits_for_the_device():
    reduce_aside_then(lambda _: torch.cuda.synchronize())


@scenario(paced_by_host=True)
def host_waits_for_a_stream():
    reduce_aside_then(lambda stream: stream.synchronize())


@scenario(paced_by_host=True)
def host_waits_for_an_event():
    reduce_aside_then(lambda stream: stream.record_event().synchronize())


@scenario(paced_by_host=True)
def host_waits_in_place_of_the_work():
    late(lambda: (dist.all_reduce(ones(), async_op=True), torch.cuda.synchronize()))


@scenario()
def wait_that_is_not_seen():
    def reduce_aside(stream=torch.cuda.Stream()):  # noqa: B008
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            dist.all_reduce(ones())
        torch.accelerator.current_stream().wait_stream(stream)

    late(reduce_aside)


@scenario()
def work_waited_for_much_later():
    kept = []
    late(lambda: (kept.append(dist.all_reduce(ones(), async_op=True)), dist.all_reduce(ones())))
    for work in kept:
        work.wait()


@scenario()
def future_waited_for():
    late(lambda: dist.all_reduce(ones(), async_op=True).get_future().wait())


@scenario()
def in_backward_after_autograd_grad():
    """Autograd's thread first communicates in a pass that is no phase of a step."""
    learner = Learner()
    learner.weight.register_hook(lambda _: (compute(LATE * rank), dist.all_reduce(ones()))[1])
    torch.autograd.grad(learner.weight.sum(), learner.weight)
    learner.train()


@scenario()
def optimizer_on_its_own_stream():
    learner, stream = Learner(), torch.cuda.Stream()
    for _ in DataLoader(torch.ones(STEPS)):
        compute(LATE * rank)
        dist.all_reduce(ones())
        learner.passes()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            learner.optimizer.step()
        torch.cuda.current_stream().wait_stream(stream)


@scenario()
def own_compute_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        late(lambda: dist.all_reduce(ones()))


@scenario(paced_by_host=True)
def ddp_buffers():
    """DDP broadcasts buffers before each forward pass, and waits for that in C++."""
    network = nn.Linear(4, 4).cuda()
    network.register_buffer("statistics", ones())
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        compute(LATE * rank)
        model(ones()).sum().backward()
        optimizer.step()


@scenario()
def overlapped():
    """Rank 1 issues it late, and both have enough to do until it is complete."""

    def hide():
        compute(LATE / 2 * rank)
        work = dist.all_reduce(ones(), async_op=True)
        compute(2 * LATE - LATE / 2 * rank)
        work.wait()

    Learner().train(hide)


@scenario(paced_by_host=True)
def loader_waits_for_the_device():
    def copy_that_waits(samples):
        torch.cuda.synchronize()
        return samples

    Learner().train(loader=DataLoader(torch.ones(STEPS), collate_fn=copy_that_waits))


@scenario(paced_by_host=True, in_real_time=True)
def slow_loader():
    def read(samples):
        torch.cuda.synchronize()
        sleep(LATE)
        return samples

    Learner().train(loader=DataLoader(torch.ones(STEPS), collate_fn=read))


@scenario(trace_first=0, trace_every=0, device_timing_every=10)
def every_tenth():
    def aside(stream=torch.cuda.Stream()):  # noqa: B008
        dist.broadcast(ones(), 0)
        with torch.cuda.stream(stream):
            dist.all_reduce(ones())
        torch.cuda.synchronize()

    Learner(0.001, 0.002).train(aside, steps=100)


@scenario(device_timing_every=0)
def timing_off():
    Learner().train(lambda: dist.all_reduce(ones()))


@scenario(in_real_time=True)
def small_pool():
    most, device_clock.MOST_EVENTS = device_clock.MOST_EVENTS, 64
    with gpu_tools.held():
        Learner(0, 0).train(lambda: dist.all_reduce(ones()), steps=40)
    device_clock.MOST_EVENTS = most


def capture(work, **options):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph(**options)
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph


def whole_step(learner, tensor=None):
    learner.passes()
    if tensor is not None:
        dist.all_reduce(tensor)
    learner.optimizer.step()


@scenario(stall_timeout=0.6)
def graph_of_a_step():
    learner, tensor = Learner(), ones()
    graph = capture(lambda: whole_step(learner, tensor))
    for _ in range(30):
        graph.replay()
        torch.cuda.synchronize()


@scenario()
def graph_on_one_rank():
    learner, tensor = Learner(), ones()
    graph = capture(lambda: whole_step(learner, tensor)) if rank else None
    for _ in range(STEPS):
        graph.replay() if graph else whole_step(learner, tensor)


def late_in_a_graph(communicate, **options):
    communicate()
    learner = Learner()
    graph = capture(lambda: (learner.passes(), compute(LATE * rank), communicate()), **options)
    for _ in DataLoader(torch.ones(2 * STEPS)):
        graph.replay()
        learner.optimizer.step()
    torch.cuda.synchronize()
    return graph


@scenario()
def graph_synchronous():
    tensor = ones()
    graph = late_in_a_graph(lambda: dist.all_reduce(tensor))
    torch_otel.uninstrument()
    gc.collect()
    graph.replay()  # with our events gone


@scenario()
def graph_work_wait():
    tensor = ones()
    late_in_a_graph(lambda: dist.all_reduce(tensor, async_op=True).wait())


@scenario()
def graph_wait_tensor():
    tensor = ones()
    late_in_a_graph(lambda: functional.all_reduce(tensor, "sum", dist.group.WORLD).wait())


@scenario()
def graph_side_stream():
    tensor, side = ones(), torch.cuda.Stream()

    def communicate():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_reduce(tensor)
        torch.cuda.current_stream().wait_stream(side)

    late_in_a_graph(communicate)


@scenario()
def graph_that_the_job_keeps():
    tensor = ones()
    late_in_a_graph(lambda: dist.all_reduce(tensor), keep_graph=True)


@scenario()
def graph_of_compute():
    learner = Learner(backward=BACKWARD + LATE * rank)
    graph = capture(learner.passes)
    for _ in range(2 * STEPS):
        graph.replay()
        dist.all_reduce(ones())
        learner.optimizer.step()


@scenario()
def capture_on_a_thread():
    began, trained = threading.Event(), threading.Event()

    def side():
        torch.cuda.set_device(device)
        capture(lambda: (began.set(), trained.wait(), compute(0.001)))

    learner = Learner(0, 0)
    learner.train(steps=2)  # which leaves events to be read
    thread = threading.Thread(target=side)
    thread.start()
    began.wait()
    for _ in range(2):
        with torch_otel.step():
            compute(0.001)
    torch_otel.flush()
    trained.set()
    thread.join()


@scenario(in_real_time=True, stall_timeout=0.6)
def long_queue():
    """The host is blocked for much longer than the timeout, while the device works through steps."""
    Learner(0.1, 0.1).train(lambda: dist.all_reduce(ones()), steps=12)
    torch.cuda.synchronize()


@scenario(in_real_time=True, stall_timeout=0.5)
def stalled_stream():
    Learner(0, 0).train(lambda: dist.all_reduce(ones()), steps=3)
    with gpu_tools.held():
        for _ in range(2):
            dist.all_reduce(ones(), async_op=True).wait()
        folder = Path(os.environ["OTEL_PYTHON_TORCH_OUTPUT_DIR"], "stalled_stream")
        while not any('issued\\": 5' in each.read_text() for each in folder.glob(f"rank{rank}.*")):
            time.sleep(0.1)
    torch.cuda.synchronize()


@scenario(paced_by_host=True, in_real_time=True)
def gloo_on_the_host():
    """A GPU job that also talks through Gloo. The device is busy for part of rank 0's wait."""
    group = dist.new_group(backend="gloo")

    def vote():
        sleep((FORWARD + BACKWARD + LATE) * rank)
        dist.all_reduce(torch.ones(1), group=group)

    Learner().train(vote)


if __name__ == "__main__":
    backend, how, *chosen = sys.argv[1:]
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(device := rank % torch.cuda.device_count())
    calibrate()
    dist.init_process_group(backend)
    dist.all_reduce(ones())
    for name in filter(lambda name: not chosen or name in chosen, SCENARIOS):
        function, stretch, in_real_time, settings = SCENARIOS[name]
        dist.barrier(device_ids=[device])
        before = counters()
        os.environ.pop("SIMULATED_GPU_INSTANT_HOST", None)
        if how == "exact" and not in_real_time:
            os.environ["SIMULATED_GPU_INSTANT_HOST"] = "1"
        if how != "bare":
            torch_otel.instrument(run_id=name, **settings)
        function()
        torch.cuda.synchronize()
        torch_otel.uninstrument()
        tell_counters(name, before=before)
    torch.cuda.synchronize()
    dist.destroy_process_group()
