"""Runs a random program for each seed: random_programs_job.py bare|TAP FIRST_SEED LAST_SEED

Every rank draws the same program. A bare run skips only `instrument()` and `uninstrument()`.
"""

import hashlib
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from scenarios import tell

import torch_otel

tap, first, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
ACTIONS, MOST_GROUPS, CHILD_S = 60, 6, 10
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


def call(operation, group, root, tensor):
    """A function that issues it, and the tensors that then hold its results."""
    size = dist.get_world_size(group)
    pieces, whole = [tensor + index for index in range(size)], tensor.repeat(size)
    at_root, other = pieces if rank == root else None, torch.zeros_like(whole)
    arguments = {
        "all_reduce": (tensor,),
        "broadcast": (tensor, root),
        "all_gather": (pieces, tensor),
        "all_gather_into_tensor": (other, tensor),
        "all_to_all_single": (other, whole),
        "gather": (tensor, at_root, root),
        "scatter": (tensor, at_root, root),
        "barrier": (),
    }[operation]

    def issue(asynchronous):
        return getattr(dist, operation)(*arguments, group=group, async_op=asynchronous)

    return issue, [tensor, other, *pieces]


def status_of_child():
    """None if it does not end."""
    if not (child := os.fork()):
        os._exit(sum(int(batch) for batch in torch.utils.data.DataLoader(range(5))))
    deadline = time.monotonic() + CHILD_S
    while time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return status
        time.sleep(0.002)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return None


OPERATIONS = (
    "all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "all_to_all_single",
    "gather", "scatter", "barrier",
)  # fmt: skip


class Program:
    def __init__(self, seed):
        self.seed, self.draw, self.digest = seed, random.Random(seed), hashlib.sha256()
        torch.manual_seed(seed * world + rank)
        random.seed(seed)
        self.groups = [(dist.group.WORLD, list(range(world)))]
        self.unfinished, self.sessions, self.counted_from = [], 0, None
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def run(self):
        actions = {
            self.blocking: 5, self.asynchronous: 4, self.wait: 2, self.transfer: 2, self.threads: 2,
            self.new_group: 1, self.bad_call: 1, self.train: 3, self.failing_step: 1, self.fork: 0.5,
            self.switch: 2,
        }  # fmt: skip
        for action in self.draw.choices(list(actions), list(actions.values()), k=ACTIONS):
            action()
        self.wait()
        if self.counted_from is not None:
            self.switch()
        self.note(random.random(), torch.rand(1), *self.model.parameters())
        for group, members in self.groups[1:]:
            if rank in members:
                dist.destroy_process_group(group)
        return self.digest.hexdigest()

    def note(self, *values):
        plain = [each.tolist() if torch.is_tensor(each) else each for each in values]
        self.digest.update(repr(plain).encode())

    def any_call(self, chosen=None):
        """None on a rank outside the group, which draws the same numbers all the same."""
        group, members = chosen or self.draw.choice(self.groups)
        operation, root = self.draw.choice(OPERATIONS), self.draw.choice(members)
        dtype = self.draw.choice([torch.float32, torch.float64, torch.int64])
        tensor = (torch.rand(self.draw.choice([1, 5, 300])) * 100).to(dtype)
        return call(operation, group, root, tensor) if rank in members else None

    def blocking(self):
        if made := self.any_call():
            made[0](False)
            self.note(*made[1])

    def asynchronous(self):
        if made := self.any_call():
            self.unfinished.append((made[0](True), made[1]))

    def wait(self):
        while self.unfinished:
            work, tensors = self.unfinished.pop()
            self.note(work.wait(), *tensors)

    def transfer(self):
        group, members = self.draw.choice(self.groups)
        (sender, receiver), tensor = self.draw.sample(members, 2), torch.rand(4)
        if rank == sender:
            dist.send(tensor, receiver, group)
        elif rank == receiver:
            self.note(dist.recv(tensor, sender, group), tensor)

    def threads(self):
        """At the same time, each on a group of its own."""
        chosen = self.draw.sample(self.groups, min(len(self.groups), 3))
        calls = list(filter(None, map(self.any_call, chosen)))
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda made: made[0](False), calls))
        self.note(*(tensor for _, tensors in calls for tensor in tensors))

    def new_group(self):
        if len(self.groups) < MOST_GROUPS:
            members = sorted(self.draw.sample(range(world), self.draw.randint(2, world)))
            self.groups.append((dist.new_group(members), members))

    def bad_call(self):
        """The backend refuses it on every rank."""
        bad = self.draw.choice([
            lambda: dist.all_gather([torch.ones(2)] * world, torch.ones(3)),
            lambda: dist.all_to_all_single(torch.ones(world + 1), torch.ones(world + 1), [1]),
            lambda: dist.group.WORLD.allreduce([torch.ones(1), torch.ones(2)]),
        ])  # fmt: skip
        name = dist.group.WORLD.group_name
        before = self.sequence_numbers()[name]
        try:
            bad()
        except (RuntimeError, ValueError) as error:
            self.note(type(error).__name__, str(error))
        if self.counted_from is not None:  # torch 2.8 spends a number on some calls that it refuses
            self.counted_from[name] += self.sequence_numbers()[name] - before

    def train(self):
        for batch in torch.utils.data.DataLoader(torch.rand(4, 3), 2, shuffle=True):
            self.optimizer.zero_grad()
            self.model(batch).sum().backward()
            self.optimizer.step()

    def failing_step(self):
        try:
            with torch_otel.step():
                self.blocking()
                raise KeyError("planted")
        except KeyError as error:
            self.note(repr(error))

    def fork(self):
        status = status_of_child()
        if status is None and sys.version_info < (3, 12):
            status = status_of_child()  # torch's threads hit CPython's gh-112275 in a bare run too
        assert status is not None, "the child is stuck"
        self.note(status)

    def sequence_numbers(self):
        own = (group for group, members in self.groups if rank in members)
        return {group.group_name: group._get_sequence_number_for_group() for group in own}

    def switch(self):
        run_id, now = f"{self.seed}-{self.sessions}", self.sequence_numbers()
        if self.counted_from is None:
            self.counted_from = now
            if tap != "bare":
                torch_otel.instrument(tap=tap, run_id=run_id)
        else:
            torch_otel.uninstrument()
            counts = {name: number - self.counted_from.get(name, 0) for name, number in now.items()}
            tell("counts", [run_id, rank, counts])
            self.sessions, self.counted_from = self.sessions + 1, None


for seed in range(first, last + 1):
    tell("digest", [seed, Program(seed).run()])
dist.barrier()
dist.destroy_process_group()
