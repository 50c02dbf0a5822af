"""Host memory, from Linux's /proc and cgroup files. Elsewhere there is none to report."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

from torch_otel.capture import stored
from torch_otel.model import names
from torch_otel.model.records import Attributes, Failure, Memory

_NO_LIMIT = 1 << 60  # cgroup v1 writes "unlimited" as a huge number
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")


def read(device: Memory | None = None) -> Memory:
    reading = Memory({**device.usage}, {**device.limit}) if device else Memory({}, {})
    if statm := _text(Path("/proc/self/statm")):
        page = os.sysconf("SC_PAGE_SIZE")
        reading.usage["process"] = int(statm.split()[1]) * page
        reading.limit["process"] = os.sysconf("SC_PHYS_PAGES") * page
    for figures, path in zip(reading, cgroup_files(), strict=False):
        if (text := _text(path)).isdecimal() and int(text) < _NO_LIMIT:
            figures["container"] = int(text)
    return reading


def attributes(device: Memory | None = None) -> Attributes:
    sizes = {
        f"{names.MEMORY}{side}.{kind}": size
        for side, figures in read(device)._asdict().items()
        for kind, size in figures.items()
    }
    return {**sizes, names.MEMORY_FILES: mapped_files()}


def mapped_files() -> int:
    """The part of the process's memory that the kernel can take back, such as a mapped dataset's."""
    found = re.search(r"^RssFile:\s*(\d+)", _text(Path("/proc/self/status")), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def ran_out(error: BaseException) -> bool:
    if stored.is_a(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        return True
    message = Failure.of(error).message.lower() if stored.is_a(error, RuntimeError) else ""
    return any(words in message for words in _OUT_OF_MEMORY)


def oom_kills() -> int | None:
    """How many processes of this cgroup the kernel has killed for want of memory."""
    for usage in cgroup_files()[:1]:
        for name in ("memory.events", "memory.oom_control"):  # of cgroup v2 and v1
            if found := re.search(r"^oom_kill (\d+)", _text(usage.with_name(name)), re.MULTILINE):
                return int(found[1])
    return None


@functools.cache
def cgroup_files(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> tuple[Path, ...]:
    """The usage and limit files of the nearest cgroup with a limit, else of the nearest."""
    found = []
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            top, files = mount, ("memory.current", "memory.max")
        elif "memory" in controllers.split(","):
            top, files = mount / "memory", ("memory.usage_in_bytes", "memory.limit_in_bytes")
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):  # Slurm sets the limit on the job, above the task
            usage, limit = (top / folder / name for name in files)
            if (text := _text(limit)).isdecimal() and int(text) < _NO_LIMIT:
                return usage, limit
            if text:
                found.append((usage, limit))
    return found[0] if found else ()


def _text(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
