"""`torch-otel report`."""

from __future__ import annotations

import argparse
import gc
import json
import sys
from pathlib import Path

from rich.console import Console

from torch_otel.model import settings
from torch_otel.report.analysis import Analysis
from torch_otel.report.errors import MALFORMED, InputError
from torch_otel.report.load import sources
from torch_otel.report.load.attempts import Loaded
from torch_otel.report.render import page, summary, terminal
from torch_otel.report.render.progress import Progress


def report(arguments: argparse.Namespace) -> int:
    html = Path(arguments.html) if arguments.html else None
    if html and html.is_file() and not _is_page(html):
        raise InputError(f"{html}: --html would overwrite a file that is not a web page")
    gc.disable()  # reading makes millions of objects and no cycles, and the process is short
    try:
        source = settings.load().output_dir if arguments.source is None else arguments.source
        headers, lookback_s = dict(arguments.header), arguments.lookback * 86_400
        with Progress() as progress:
            loaded = sources.load(source, arguments.run, headers, lookback_s, progress.update)
        show(loaded, as_json=arguments.json, html=html)
    finally:
        gc.enable()
    return 0


def show(loaded: Loaded, *, as_json: bool = False, html: Path | None = None) -> None:
    try:
        analysis = Analysis(loaded.run)
        summarized = summary.summarize(analysis, loaded)
        if as_json:
            printed = json.dumps(summarized, indent=2) + "\n"
        else:
            printed = terminal.render(summarized, Console() if sys.stdout.isatty() else None)
        drawn = page.render(summarized, analysis) if html else ""
    except MALFORMED as error:
        raise InputError(
            f"run {loaded.run.run_id}: an attribute has the wrong type: {error!r}"
        ) from None
    write(printed)
    if html:
        try:
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(drawn, encoding="utf-8")
        except OSError as error:
            raise InputError(f"{html}: can't write the page: {error.strerror}") from None
        print(f"\nThe same as a page: {html}", file=sys.stderr)


def write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _is_page(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm") or path.stat().st_size == 0
