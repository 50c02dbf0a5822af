"""Builds the simulated GPU of tests/simulated_gpu on demand, and puts jobs on it.

In a shell: eval "$(python -m tests.support.gpu)"
"""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import programs

SOURCES = Path(__file__).parents[1] / "simulated_gpu"
DEVICES = 8
ON_HARDWARE = os.environ.get("TORCH_OTEL_GPU") == "real"
# From this release on, CI must run the simulator. Older ones may be built for CUDA 12.
REQUIRED_FROM_TORCH = (2, 14)


class Unavailable(Exception):
    """This machine or this build of torch can't run the simulator."""


def simulated():
    """The variables that put a job on the simulated GPU: `job.ranks(..., **gpu.simulated())`.

    Where it can't run, this skips the calling test with the reason, or in CI fails it.
    """
    try:
        return variables()
    except Unavailable as error:
        reason = str(error)
    release = tuple(int(part) for part in _torch_build()["__version__"].split(".")[:2])
    return (programs.missing if release >= REQUIRED_FROM_TORCH else pytest.skip)(reason)


def for_ranks(ranks=2):
    """The same, or under `make test-gpu` the variables for this machine's real GPUs."""
    if not ON_HARDWARE:
        return simulated()
    count = _real_devices()
    if not count:
        pytest.fail("make test-gpu needs an NVIDIA GPU, and torch finds none")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    found = {"CUDA_VISIBLE_DEVICES": visible, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    if ranks > count:
        found |= {"NCCL_HOSTID": "host", "NCCL_MULTI_RANK_GPU_ENABLE": 1}
        if refusal := _refusal_to_share(tuple(found.items())):
            pytest.skip(f"NCCL won't put two ranks on one GPU here: {refusal}")
    return found


def has_a_device_each(ranks=2):
    """Ranks that take turns on one GPU slow each other down, so their times prove nothing."""
    return not ON_HARDWARE or _real_devices() >= ranks


only_simulated = pytest.mark.skipif(
    ON_HARDWARE, reason="it needs the simulator's counters or faults"
)


@functools.cache
def _real_devices():
    import torch

    return torch.cuda.device_count()


@functools.cache
def _refusal_to_share(settings):
    from tests.support.launching import Job

    with tempfile.TemporaryDirectory() as folder, Job(folder) as job:
        job.ranks("gpu_scenarios.py", "nccl", "bare", "none", launcher=False, **dict(settings))
        try:
            job.wait(seconds=90)
        except (AssertionError, subprocess.TimeoutExpired):
            return (job.output.strip().splitlines() or ["it hangs"])[-1]
    return None


def variables():
    """As `simulated`, for use outside a test. It raises `Unavailable`."""
    folder = _built()

    def in_front(name, path):
        return os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))

    return {
        "LD_PRELOAD": in_front("LD_PRELOAD", folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": in_front("PYTHONPATH", folder),
        # `launching.environment` hides every device unless it is told otherwise.
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(DEVICES))),
    }


@functools.cache
def _torch_build():
    """The contents of `torch.version`, without the seconds that importing torch takes."""
    return runpy.run_path(str(Path(importlib.util.find_spec("torch").origin).parent / "version.py"))


@functools.cache
def _built():
    version, cuda = _torch_build()["__version__"], _torch_build()["cuda"]
    if not (cuda or "").startswith("13."):
        built_for = f"CUDA {cuda}" if cuda else "no CUDA"
        raise Unavailable(
            f"the simulated GPU needs a CUDA 13 build of torch, and {version} has {built_for}"
        )
    folder = programs.CACHE / "simulated-gpu" / f"torch-{version}-{_fingerprint()}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # xdist's workers all ask at once
        if not folder.exists():
            _compile(folder)
    return folder


def _fingerprint():
    """A digest of the sources, and of the versions of the packages whose headers they include."""
    digest = hashlib.sha256()
    for pattern in ("build", "*.cpp", "*.h", "simulated_gpu_*.py"):
        for path in sorted(SOURCES.glob(pattern)):
            digest.update(path.name.encode() + path.read_bytes())
    for package in ("nvidia-cuda-runtime", "nvidia-nccl-cu13"):
        try:
            digest.update(importlib.metadata.version(package).encode())
        except importlib.metadata.PackageNotFoundError:
            raise Unavailable(f"the simulated GPU needs the headers of {package}") from None
    return digest.hexdigest()[:12]


def _compile(folder):
    """The folder appears whole or not at all. A compiler's error is never a reason to skip."""
    if not shutil.which("g++"):
        raise Unavailable("the simulated GPU needs g++, which is not installed")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        out = Path(scratch) / "out"
        subprocess.run([SOURCES / "build", sys.executable, out], check=True)
        out.rename(folder)


if __name__ == "__main__":
    try:
        for name, value in variables().items():
            print(f"export {name}={shlex.quote(value)}")
    except Unavailable as error:
        sys.exit(str(error))
