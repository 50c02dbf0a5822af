"""What the commands that read runs share: their sources, and where their output goes."""

from __future__ import annotations

import argparse
import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console

from torch_otel.model import settings
from torch_otel.report.collected.run import Wanted
from torch_otel.report.errors import InputError
from torch_otel.report.present.progress import Progress
from torch_otel.report.sources import reader
from torch_otel.report.sources.attempts import Loaded


def given_sources(arguments: argparse.Namespace) -> list[str]:
    return list(arguments.sources) or [settings.load().output_dir]


def load(
    arguments: argparse.Namespace,
    listed: list[str],
    run: str | None,
    keeping: Wanted = Wanted(),  # noqa: B008
) -> Loaded:
    headers, lookback_s = dict(arguments.header), arguments.lookback * 86_400
    with Progress() as progress:
        return reader.load(listed, run, headers, lookback_s, progress.update, keeping=keeping)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Reading makes millions of objects and no cycles, and the process is short."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def terminal() -> Console | None:
    return Console() if sys.stdout.isatty() else None


def write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def page_path(given: str | None) -> Path | None:
    """A slip such as `--html train.py` must not cost the user a file."""
    path = Path(given) if given else None
    if path and holds_data(path) and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: --html would overwrite a file that is not a web page")
    return path


def holds_data(path: Path) -> bool:
    with contextlib.suppress(OSError):  # writing it will name the cause
        return path.is_file() and path.stat().st_size > 0
    return False


def save(path: Path, pieces: Iterable[str], what: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
    except OSError as error:
        raise InputError(f"{path}: can't write the {what}: {error.strerror}") from None


def save_page(path: Path, page: str) -> None:
    save(path, [page], "page")
    print(f"\nThe same as a page: {path}", file=sys.stderr)
