"""Runs a function on real Gloo ranks, forked so that each run needn't import torch again."""

import os
import signal
import sys
import time

import torch

from tests.support.launching import environment, free_port


def start_ranks(count, main, log=None, **settings):
    """The children leave through the interpreter's ordinary exit, as a script does."""
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    sys.stdout.flush()
    pids = []
    for rank in range(count):
        if (pid := os.fork()) == 0:
            os.environ.update(environment(RANK=rank, **world, **settings))
            torch.set_num_threads(1)  # as torchrun does; torch read the variable before the fork
            if log:
                descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                os.dup2(descriptor, 1)
                os.dup2(descriptor, 2)
            main()
            sys.exit()
        pids.append(pid)
    return pids


def wait(pids, seconds, until=lambda: False):
    """Each one's exit status, or None for one that had to be killed."""
    statuses, deadline = {}, time.monotonic() + seconds
    while len(statuses) < len(pids) and time.monotonic() < deadline and not until():
        time.sleep(0.1)
        for pid in set(pids) - statuses.keys():
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                statuses[pid] = os.waitstatus_to_exitcode(status)
    for pid in set(pids) - statuses.keys():
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return [statuses.get(pid) for pid in pids]
