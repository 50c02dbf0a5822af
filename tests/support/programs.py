"""Programs that some tests need. A missing one skips them, except in CI."""

import os
import shutil
from pathlib import Path

import pytest

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch-otel"
CACHE = Path(os.environ.get("TORCH_OTEL_CACHE") or _CACHE)


def find(*names):
    path = os.pathsep.join([str(CACHE / "bin"), os.environ["PATH"]])
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    return missing(
        f"{names[0]} is not installed or built; CONTRIBUTING.md says where it comes from"
    )


def missing(reason):
    (pytest.fail if os.environ.get("TORCH_OTEL_REQUIRE_PROGRAMS") else pytest.skip)(reason)
