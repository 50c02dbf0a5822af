"""Reads a few of a tensor's bytes, with no operator, kernel or wait.

On the host they are read in place. On a GPU, a copy to pinned memory is queued behind the work that
makes them, and is looked at in a later step. Its room is first filled with a pattern, so that the
driver needn't be asked whether it has come.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from opentelemetry.instrumentation.pytorch.cuda_runtime import CudaRuntime

from torch_otel.probe import Probe, stored

_ROOM = 2**20
_MOST_WAITING = 4096
_NOT_YET = b"\x01\x00\x5a\x80\xc3\x3c\x0f\x00"
"""As a float of any width it is next to zero."""
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Region(NamedTuple):
    """Some memory, on the host if its device is -1. It is valid only during the hook that found it."""

    address: int
    size: int
    device: int = -1


def plain(tensor: Any) -> Any:
    """The tensor, or a DTensor's own shard. None where only other code knows how it is stored."""
    if type(tensor) not in _PLAIN and type(tensor).__module__.startswith("torch.distributed"):
        tensor = stored.field(tensor, "_local_tensor")
    is_plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    if is_plain and (tensor.is_cpu or tensor.is_cuda) and torch._C._has_storage(tensor):
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return None if is_wrapped or torch._is_functional_tensor(tensor) else tensor
    return None


def region_of(tensor: Any) -> Region | None:
    """From a `plain` tensor's first element to its last, with any gaps."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    address = tensor.data_ptr() if tensor.numel() else 0
    if address <= tensor.storage_offset() * tensor.element_size():  # its storage has been freed
        return None
    return Region(address, (last + 1) * tensor.element_size(), tensor.get_device())


def scalar_on_host(tensor: Any) -> bytes | None:
    """A quick way for the usual loss. None if it needs `plain` and `region_of`."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.dim():
        return None
    try:
        address, size = tensor.data_ptr(), tensor.element_size()
    except RuntimeError:  # it wraps another, or has no storage
        return None
    return ctypes.string_at(address, size) if address > tensor.storage_offset() * size else None


class _Reading(NamedTuple):
    pieces: list[bytes | Region]
    """A region is in our pinned memory."""
    then: Callable[[bytes], object]
    began_at: int


class Values:
    """Hands over what was read in the order that it was asked for."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._waiting: deque[_Reading] = deque()
        self._used = 0
        """Bytes of pinned memory so far, which is used as a ring."""

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def read(self, pieces: Sequence[bytes | Region], then: Callable[[bytes], object]) -> bool:
        """False if they can't be read, and `then` will not be called."""
        if self._waiting:
            self.poll()
        on_device = [each for each in pieces if type(each) is Region and each.device >= 0]
        if len(self._waiting) >= _MOST_WAITING or (on_device and not self._can_copy(on_device)):
            return False
        began_at = self._used
        self._waiting.append(_Reading(list(map(self._take, pieces)), then, began_at))
        self.poll()
        return True

    def poll(self) -> None:
        waiting = self._waiting
        # A value may equal the pattern. The next copy's arrival then shows that it has come.
        while waiting and (
            _has_come(waiting[0]) or (len(waiting) > 1 and _has_come(waiting[1], by_copy=True))
        ):
            pieces, then, _ = waiting.popleft()
            then(b"".join(ctypes.string_at(*p[:2]) if type(p) is Region else p for p in pieces))  # type: ignore[misc]

    def _can_copy(self, regions: list[Region]) -> bool:
        oldest = self._waiting[0].began_at if self._waiting else self._used
        return (
            self._used - oldest + 2 * sum(each.size for each in regions) <= _ROOM
            and {each.device for each in regions} == {torch._C._cuda_getDevice()}
            and not (self._probe.graphs.open or torch._C._cuda_isCurrentStreamCapturing())
            and _pinned() is not None
        )

    def _take(self, piece: bytes | Region) -> bytes | Region:
        if not isinstance(piece, Region):
            return piece
        if piece.device < 0 or (pinned := _pinned()) is None:
            return ctypes.string_at(piece.address, piece.size)
        if self._used % _ROOM + piece.size > _ROOM:
            self._used += -self._used % _ROOM
        runtime, start = pinned
        room, self._used = Region(start + self._used % _ROOM, piece.size), self._used + piece.size
        address, pattern = _end_of(room)
        ctypes.memmove(address, pattern, len(pattern))
        stream = torch._C._cuda_getCurrentRawStream(piece.device)
        runtime.copy_to_host(room.address, piece.address, piece.size, stream)
        return room


@functools.cache
def _pinned() -> tuple[CudaRuntime, int] | None:
    """It is never freed, since that would wait for the device."""
    with contextlib.suppress(AttributeError):  # a build that links the runtime statically
        return (runtime := CudaRuntime()), runtime.pinned(_ROOM)
    return None


def _end_of(room: Region) -> tuple[int, bytes]:
    pattern = _NOT_YET[: room.size]
    return room.address + room.size - len(pattern), pattern


def _has_come(reading: _Reading, *, by_copy: bool = False) -> bool:
    for piece in reversed(reading.pieces):
        if isinstance(piece, Region):
            address, pattern = _end_of(piece)
            return ctypes.string_at(address, len(pattern)) != pattern
    return not by_copy
