"""A fork and a gRPC export take turns, and neither waits for ever."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from torch_otel.process.fork_gate import ForkGate


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as threads:
        yield threads


@pytest.fixture
def held():
    """Work that says when it has begun, and lasts until it is released."""

    def work():
        work.begun.set()
        return work.released.wait(30)

    work.begun, work.released = threading.Event(), threading.Event()
    yield work
    work.released.set()


def test_a_fork_waits_for_an_export(pool, held):
    gate = ForkGate(patience=60)
    pool.submit(gate.between_forks, held, held.released.set)
    held.begun.wait()
    fork = pool.submit(gate.before_fork)
    assert not wait([fork], 0.1).done
    held.released.set()
    assert wait([fork], 20).done


def test_an_export_waits_for_a_fork(pool):
    gate = ForkGate(patience=60)
    gate.before_fork()
    export = pool.submit(gate.between_forks, lambda: "sent", print)
    assert not wait([export], 0.1).done
    gate.after_fork()
    assert export.result(20) == "sent"


def test_a_fork_goes_ahead_of_an_export_that_will_not_be_cancelled(pool, held):
    gate, cancelled = ForkGate(patience=0.05), threading.Event()
    export = pool.submit(gate.between_forks, held, cancelled.set)
    held.begun.wait()
    gate.before_fork()
    assert cancelled.is_set()
    assert not export.done()
    held.released.set()


def test_a_fork_neither_waits_for_nor_cancels_the_sleep_before_a_retry(pool, held):
    gate, cancelled = ForkGate(patience=60), threading.Event()
    export = pool.submit(gate.between_forks, lambda: gate.allowing_forks(held), cancelled.set)
    held.begun.wait()
    gate.before_fork()
    gate.after_fork()
    held.released.set()
    assert export.result() is True
    assert not cancelled.is_set()
