"""The job's own waits. They end operations that have no future, and show exposed communication.

Holding a `Work` would keep its tensors alive, so a call is tied to it weakly, as it is returned.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.c10d import kernels
from opentelemetry.instrumentation.pytorch.observing import Call, observed, skip_frame

from torch_otel.capture.guard import guarded
from torch_otel.capture.patches import Function, Patches
from torch_otel.capture.recorder import Recorder
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model.records import Collective, Failure, Pause

_SHORTEST_WAIT_S = 0.00002
_MOST_EXPECTED = 1024
_METHOD_STEMS = (
    "allreduce",
    "allgather",
    "all_gather",
    "alltoall",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "scatter",
    "send",
)


class _Local(threading.local):
    unclaimed: Collective | None = None
    """Launched on this thread, with its `Work` on the way back to Python."""
    group: Any = None
    """The group whose Python method is running, and so will return the `Work`."""
    on_return: tuple[Callable[[Collective, Any, bool], object], Collective, bool] | None = None
    wait_is_timed = False
    """The next wait is a synchronous call's own, which its record covers."""


class Waits:
    def __init__(self, patches: Patches, runtime: Runtime) -> None:
        self.local = _Local()
        self.on_error: Callable[[BaseException], object] = lambda error: None
        self._patches, self._runtime = patches, runtime
        self._by_work: dict[int, tuple[weakref.ref[Any], Collective]] = {}
        self._by_storage: dict[int, Collective] = {}
        self._watching_tensors = False

    def expect(self, call: Collective, output: Any) -> None:
        """A functional collective is waited for by its output, and never shows Python a `Work`."""
        if call.name in ("reduce_scatter", "recv"):
            if len(self._by_storage) >= _MOST_EXPECTED:
                self._by_storage.clear()
            self._by_storage[output.untyped_storage().data_ptr()] = call

    def launched(self, call: Collective, synchronous: bool) -> None:
        self.local.wait_is_timed = synchronous
        if not synchronous:
            self.local.unclaimed = call
            if not (
                self._watching_tensors or call.device_backend or call.origin in ("ddp", "fsdp")
            ):
                self._watch_tensors()

    @guarded
    def claim(self, work: Any) -> None:
        call, self.local.unclaimed = self.local.unclaimed, None
        if call is None or work is None or call.end:
            return
        key = id(work)

        @guarded
        def dropped(reference: object) -> None:
            del self._by_work[key]
            if call.timing == "wait" and not call.end:
                call.timing, call.end = "launch", call.start

        self._by_work[key] = weakref.ref(work, dropped), call

    def wait_for_work(self, waiting: Call) -> Iterator[None]:
        work = waiting.args[0]
        call = self._by_work[id(work)][1] if id(work) in self._by_work else None
        for _ in self._wait(waiting, call):
            yield
            if call and call.name == "recv" and call.peer is None and waiting.error is None:
                call.peer = call.group.ranks[work._source_rank()]
                call.sequence = call.group.next_transfer("recv", call.peer)

    def _wait_for_tensors(self, waiting: Call) -> Iterator[None]:
        given = waiting.args[1]  # after the dispatch keys
        tensors = given if isinstance(given, list) else [given]
        calls = [
            self._by_storage.pop(tensor.untyped_storage().data_ptr(), None)
            for tensor in (tensors if self._by_storage else ())
            if tensor.layout is torch.strided and type(tensor) is torch.Tensor
        ]
        return self._wait(waiting, *calls)

    def _wait(self, waiting: Call, *maybe: Collective | None) -> Iterator[None]:
        recorder, calls = self._runtime.recorder, [call for call in maybe if call is not None]
        for call in calls:
            call.awaited = True
        start, on_device = perf_counter(), device_wait(recorder)
        next(on_device, None)
        yield
        next(on_device, None)
        if (now := perf_counter()) - start >= _SHORTEST_WAIT_S and recorder.awake:
            recorder.add(Pause("wait", start, now))
        for call in calls:
            if waiting.error is not None or call.timing == "wait":
                end(call, waiting.error)

    def _watch_tensors(self) -> None:
        """Only now: the kernel costs each wait some microseconds, and most jobs don't need it."""
        self._watching_tensors = True
        for name, operator in kernels.operators("_c10d_functional"):
            if name.startswith("wait_tensor"):
                kernel = observed(
                    self._patches, kernels.redispatch(operator), self._wait_for_tensors
                )
                kernels.register(self._patches, "_c10d_functional", name, kernel)


def install(patches: Patches, runtime: Runtime) -> Waits:
    waits = Waits(patches, runtime)
    local = waits.local

    def watch_method(original: Function) -> Function:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            local.group = self
            try:
                work = original(self, *args, **kwargs)
            except BaseException as error:
                waits.on_error(error)
                raise
            finally:
                local.group = None
            if deferred := local.on_return:
                local.on_return = None
                deferred[0](deferred[1], work, deferred[2])
            if local.unclaimed:
                waits.claim(work)
            return work

        return _named(method, original)

    def watch_wait(original: Function) -> Function:
        def plain(self: Any, *args: Any, **kwargs: Any) -> Any:
            return original(self, *args, **kwargs)

        timed = observed(patches, _named(plain, original), waits.wait_for_work)

        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            if local.wait_is_timed:
                local.wait_is_timed = False
                return original(self, *args, **kwargs)
            return timed(self, *args, **kwargs)

        return _named(wait, original)

    group_type = torch.distributed.ProcessGroup
    for name in list(vars(group_type)):
        if name.lstrip("_").startswith(_METHOD_STEMS):
            patches.wrap(group_type, name, watch_method)
    patches.wrap(torch.distributed.Work, "wait", watch_wait)
    return waits


def end(call: Collective, error: BaseException | None) -> None:
    if not call.end:
        if error is not None:
            call.failure = Failure.of(error)
        call.end = perf_counter()


def device_wait(recorder: Recorder) -> Iterator[None]:
    """A hook's body for a call that makes the current stream wait for communication."""
    clock = recorder.device
    if clock.times_collectives(recorder.steps.number) and (first := clock.mark()):
        pause = Pause("wait", perf_counter(), 0.0)
        yield
        last = clock.mark()
        clock.time(pause, first, last)
        clock.release(first, last)
        pause.end = pause.start  # the host doesn't wait
        recorder.add(pause)


def _named(wrapper: Function, original: Function) -> Function:
    """pybind11 takes our wrapper for a subclass's override, and would call it again without end,
    unless the calling frame has the method's name.
    """
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    return skip_frame(wrapper)
