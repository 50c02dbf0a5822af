"""The job's own waits. They end operations that have no future, and show exposed communication.

Holding a `Work` would keep its tensors alive, so a call is tied to it weakly, as it is returned.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from opentelemetry.instrumentation.pytorch.c10d import kernels
from opentelemetry.instrumentation.pytorch.c10d.kinds import Kind, kind_of
from opentelemetry.instrumentation.pytorch.dynamo import unseen

from torch_otel.model.sites import Issued
from torch_otel.probe import Call, Function, Hook, Probe, guarded

if TYPE_CHECKING:
    from torch_otel.probe import Sequences

_MOST_EXPECTED = 1024
_MOST_OUTPUTS = 64


class Launch(Struct, gc=False):
    """A call on its way through the backend. It belongs to the thread that issued it."""

    issued: Issued
    sequences: Sequences
    on_device: bool
    synchronous: bool
    waited_for_unseen: bool
    """Its caller is about to wait for it in C++."""
    future_is_a_wait: bool


class Caller(Struct):
    """What one thread is in the middle of."""

    group: Any = None
    """The group whose Python method is running, until a tap sees the call that it makes."""
    kind: Kind | None = None
    """That method's."""
    launch: Launch | None = None
    """That call. The method will return its `Work`, which is dear to get any other way."""
    timed_work: weakref.ref[Any] | None = None
    """A synchronous call's `Work`. The call's own record covers the wait for it."""
    unended: Issued | None = None
    """That call, if only the wait will end it. That spares us a callback on the backend's thread."""
    on_drop: Callable[[object], object] | None = None
    """Ends it, if the job drops the `Work` and never waits."""
    batch: list[Launch] | None = None
    """The device calls of a coalescing block, which share the `Work` that ends it."""


class _Local(threading.local):
    def __init__(self) -> None:
        self.caller = Caller()


class Waits:
    """Knows which calls each wait is for. Any thread may issue, and any other may wait."""

    def __init__(self, probe: Probe) -> None:
        self.local = _Local()
        self._probe = probe
        self._by_work: dict[int, tuple[weakref.ref[Any], list[Launch]]] = {}
        self._by_storage: dict[int, Issued] = {}
        self._watching_tensors = self._watching_futures = False

    def expect(self, issued: Issued, outputs: Sequence[Any]) -> None:
        """A functional collective is waited for by its output, and never shows Python a `Work`."""
        if len(self._by_storage) >= _MOST_EXPECTED:
            self._by_storage.clear()
        for address in filter(None, map(_storage, outputs[:_MOST_OUTPUTS])):
            self._by_storage[address] = issued
        if not self._watching_tensors:
            self._watch_tensors()

    def launched(self, launch: Launch, has_future: bool, caller: Caller, returned: Any) -> None:
        """`returned` is the `Work` that Python is being given, if any."""
        if caller.batch is not None and launch.on_device:
            caller.batch.append(launch)
            if len(caller.batch) > _MOST_EXPECTED:  # a block that raises is never ended
                caller.batch = None
        elif returned is None:
            return
        elif has_future and launch.synchronous:
            self.end_unended(caller)
            caller.timed_work = weakref.ref(returned)
        else:
            self.claim(returned, [launch], has_future)

    @guarded
    def end_unended(self, caller: Caller, error: BaseException | None = None) -> None:
        issued, caller.unended, caller.timed_work = caller.unended, None, None
        if issued is not None:
            self._probe.communication.completed(issued, error)

    @guarded
    def claim(self, work: Any, launches: list[Launch], has_future: bool) -> None:
        key, communication = id(work), self._probe.communication

        @guarded
        def dropped(reference: object) -> None:
            self._by_work.pop(key, None)
            for launch in () if has_future else launches:
                communication.abandoned(launch.issued)

        self._by_work[key] = weakref.ref(work, dropped), launches

    def wait_for_work(self, waiting: Call) -> Iterator[None]:
        work = waiting.args[0]
        launches = self._by_work[id(work)][1] if id(work) in self._by_work else []
        yield from self._wait(waiting, [launch.issued for launch in launches])
        for launch in launches if waiting.error is None else ():
            issued, sequences, request = launch.issued, launch.sequences, launch.issued.site.request
            if request.name == "recv" and request.peer is None and not request.on_device:
                peer = sequences.group.ranks[work._source_rank()]
                self._probe.communication.received_from(issued, sequences, peer)
                del self._by_work[id(work)]

    def watch_futures(self) -> None:
        """Only once a backend turns up on which `get_future` is a wait: see futures.py."""
        if not self._watching_futures:
            self._watching_futures = True
            self._probe.patches.wrap(
                torch.distributed.Work,
                "get_future",
                lambda original: _observed_method(self._probe, original, self._wait_for_future),
            )

    def _wait_for_future(self, asking: Call) -> Iterator[None] | None:
        _, launches = self._by_work.get(id(asking.args[0]), (None, []))
        calls = [launch.issued for launch in launches if launch.future_is_a_wait]
        return self._wait(asking, calls) if calls else None

    def start_coalescing(self, call: Call) -> None:
        self.local.caller.batch = []

    def end_coalescing(self, call: Call) -> Iterator[None]:
        """The backend launches the block's calls only now. Synchronous ones run on this stream."""
        caller = self.local.caller
        launches, caller.batch = caller.batch, None
        if not launches:
            return
        if all(launch.synchronous for launch in launches):
            yield from self._wait(call, [launch.issued for launch in launches])
        else:
            yield
        if call.result is not None:
            self.claim(call.result, launches, False)

    def _wait_for_tensors(self, waiting: Call) -> Iterator[None]:
        given = waiting.args[1]  # after the dispatch keys
        tensors = given if isinstance(given, list) else [given]
        found = (self._by_storage.pop(_storage(tensor), None) for tensor in tensors)
        calls = [issued for issued in found if issued is not None]
        if calls or self._by_storage:  # else this tensor has been waited for before
            yield from self._wait(waiting, calls)

    def _wait(self, waiting: Call, calls: list[Issued]) -> Iterator[None]:
        communication = self._probe.communication
        wait = communication.begin_wait(calls)
        try:
            yield
        finally:
            communication.end_wait(wait, waiting.error)

    def _watch_tensors(self) -> None:
        """Only now: the kernel costs each wait some microseconds, and most jobs don't need it."""
        self._watching_tensors = True
        for name, operator in kernels.operators("_c10d_functional"):
            if name.startswith("wait_tensor"):
                kernel = self._probe.observed(kernels.redispatch(operator), self._wait_for_tensors)
                kernels.register(self._probe, "_c10d_functional", name, kernel)


def install(
    probe: Probe,
    waits: Waits,
    returned: Callable[[Launch, Any, Caller], object],
    raised: Callable[[Launch, BaseException], object],
) -> None:
    """The last two get the outcome of each call that a group's Python method makes."""
    local = waits.local

    # A few of torch's own subclasses bind `wait` again.
    base = torch.distributed.Work
    native = (each for each in base.__subclasses__() if each.__module__.startswith("torch._C"))
    work_types = (base, *(each for each in native if "wait" in vars(each)))

    def watch_method(kind: Kind, original: Function) -> Function:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            caller = local.caller
            outer, caller.group, caller.kind, caller.launch = caller.launch, self, kind, None
            try:
                work = original(self, *args, **kwargs)
            except BaseException as error:
                if caller.launch is not None:
                    raised(caller.launch, error)
                raise
            finally:
                launch, caller.group, caller.launch = caller.launch, None, outer
            if launch is None:
                pass
            elif launch.synchronous and not launch.on_device and type(work) in work_types:
                if caller.unended is not None:
                    waits.end_unended(caller)
                if caller.on_drop is None:
                    caller.on_drop = lambda dropped: waits.end_unended(caller)
                caller.unended, caller.timed_work = launch.issued, weakref.ref(work, caller.on_drop)
            else:
                returned(launch, work, caller)
            return work

        return _named(method, original)

    def watch_wait(original: Function) -> Function:
        timed = _observed_method(probe, original, waits.wait_for_work)

        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            caller = local.caller
            if (covered := caller.timed_work) is None or covered() is not self:
                return timed(self, *args, **kwargs)
            try:
                return original(self, *args, **kwargs)
            except Exception as error:
                waits.end_unended(caller, error)
                raise
            finally:
                waits.end_unended(caller)

        return _named(wait, original)

    group_type = torch.distributed.ProcessGroup
    for name in list(vars(group_type)):
        if (kind := kind_of(name)) and name != "monitored_barrier":
            probe.patches.wrap(group_type, name, functools.partial(watch_method, kind))
    for work_type in work_types:
        probe.patches.wrap(work_type, "wait", watch_wait)
    probe.observe(group_type, "_start_coalescing", waits.start_coalescing)  # torch 2.8 to 2.16
    probe.observe(group_type, "_end_coalescing", waits.end_coalescing)


def _storage(tensor: Any) -> int:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return int(tensor.untyped_storage().data_ptr()) if plain else 0


def _observed_method(probe: Probe, original: Function, hook: Hook) -> Function:
    def plain(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs)

    return probe.observed(_named(plain, original), hook)


def _named(wrapper: Function, original: Function) -> Function:
    """pybind11 takes our wrapper for a subclass's override, and would call it again without end,
    unless the calling frame has the method's name.
    """
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    return unseen(wrapper)
