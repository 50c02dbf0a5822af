"""All that the core knows of torch, which it never imports."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch_otel.capture.device.clock import Device


class Framework(NamedTuple):
    """An instrumentor fills it in once torch is imported. Any thread may call each function."""

    facts: dict[str, Any]
    device: Callable[[], Device | None]
    is_loader_worker: Callable[[], bool]
    runs_autograd: Callable[[], bool]
    is_compiling: Callable[[], bool]
    skip_frame: Callable[[Callable[..., Any], bool], object]
    """Keeps the compiler out of a function, and optionally out of what it calls."""
    without_overrides: Callable[[], AbstractContextManager[object]]
    """In it, reading a tensor's shape or type runs no `__torch_function__` of the job's."""
    is_device_error: Callable[[Exception], bool]
    """Whether the device raised it for earlier work of the job's, such as a kernel that failed."""
