"""`torch-otel doctor`. Its exit status is 1 if something would keep telemetry from arriving."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import platform
import tempfile
import textwrap
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from torch_otel.capture import guard
from torch_otel.lifecycle import starting
from torch_otel.model import settings
from torch_otel.report import words

_PACKAGES = (
    "opentelemetry-instrumentation-pytorch",
    "torch",
    "opentelemetry-sdk",
    "opentelemetry-exporter-otlp",
    "opentelemetry-instrumentation",
    "opentelemetry-distro",
    "wrapt",
)
_OPTIONAL = {
    "torchrec": "torchrec.distributed.train_pipeline",
    "torchtnt": "torchtnt.framework",
}
_TIMEOUT_S = 3
Line = tuple[bool, str]


def doctor(arguments: argparse.Namespace) -> int:
    healthy = True
    sections = {
        "Versions": _versions,
        "Settings": _settings,
        "Patches": _patches,
        "Export": _export,
    }
    for title, check in sections.items():
        print(title)
        for good, line in check():
            healthy &= good
            print(f"  {'ok     ' if good else 'PROBLEM'}  {words.printable(line)}", flush=True)
    return 0 if healthy else 1


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Line]:
    yield True, f"Python {platform.python_version()}"
    for package in _PACKAGES:
        yield _version(package) is not None, f"{package} {_version(package) or 'is not installed'}"
    yield from (
        (True, f"{package} {_version(package)}") for package in _OPTIONAL if _version(package)
    )


def _settings() -> Iterator[Line]:
    chosen = settings.load()._asdict()
    yield True, " ".join(f"{name}={value}" for name, value in chosen.items())
    yield from ((False, f"{name} is not a setting") for name in settings.unknown_variables())
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        yield False, "OTEL_SDK_DISABLED is true, so nothing is exported"


def _patches() -> Iterator[Line]:
    starting.attach({})
    lazy = ["torch.distributed.fsdp", "torch.distributed.checkpoint"]
    for module in ("torch", *lazy, *(module for p, module in _OPTIONAL.items() if _version(p))):
        try:
            importlib.import_module(module)
        except Exception as error:
            yield False, f"{module} can't be imported: {words.first_line(repr(error))}"
    for name, instrumentor in starting.instrumentors().items():
        if not instrumentor.is_instrumented_by_opentelemetry:
            yield True, f"{name}: disabled"
            continue
        applied, missing = instrumentor.patches.applied, instrumentor.patches.missing
        listed = textwrap.shorten(", ".join(applied), 300) or "its library is not installed"
        yield True, f"{name}: {words.count(len(applied), 'patch point')}: {listed}"
        if missing:
            yield True, f"{name}: not in this version: {', '.join(missing)}"
    yield from ((False, f"a fault in {part}") for part in guard.errors)
    starting.stop()


def _export() -> Iterator[Line]:
    from torch_otel.export import otlp, sdk

    for signal in ("traces", "metrics"):
        chosen = sdk.exporter_names(signal)
        if sdk.OTLP in chosen:
            where = f"{otlp.printable_endpoint(signal)} ({otlp.protocol(signal)})"
            refusal = _refusal(signal)
            yield (
                not refusal,
                f"{signal}: {where} {f'refuses: {refusal}' if refusal else 'accepts them'}",
            )
        elif sdk.FILE in chosen:
            yield _folder(signal)
        else:
            yield True, f"{signal}: {', '.join(chosen) or 'not exported'}"
    if not (otlp.endpoint("traces") or os.environ.get("OTEL_TRACES_EXPORTER")):
        yield (
            True,
            (
                f"opentelemetry-instrument sends to {otlp.printable_endpoint('traces')} instead. "
                "To check that too, set OTEL_EXPORTER_OTLP_ENDPOINT"
            ),
        )


def _folder(signal: str) -> Line:
    folder = Path(settings.load().output_dir).expanduser().absolute()
    try:
        tempfile.TemporaryFile(dir=next(p for p in (folder, *folder.parents) if p.exists())).close()
    except OSError as error:
        return False, f"{signal}: can't write to {folder}: {error.strerror}"
    return True, f"{signal}: no endpoint is set, so `run` and instrument() write files to {folder}"


def _refusal(signal: str) -> str | None:
    """Send an empty request, which leaves nothing behind in the backend."""
    from opentelemetry.sdk.metrics.export import MetricsData

    from torch_otel.export import otlp

    said: list[str] = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())  # type: ignore[method-assign]
    logger = logging.getLogger("opentelemetry.exporter")
    logger.addHandler(handler)
    try:
        exporter = otlp.stock_exporter(signal, timeout=_TIMEOUT_S)
        result = exporter.export([] if signal == "traces" else MetricsData([]))
    except Exception as error:
        return words.first_line(repr(error))
    finally:
        logger.removeHandler(handler)
    if result.name == "SUCCESS":
        return None
    answer = said[0] if said else "no answer"
    if otlp.takes_no_metrics(f"{signal} {answer}"):
        return "it takes none, as with a lone Jaeger. Set OTEL_METRICS_EXPORTER=none"
    if "://" not in (otlp.endpoint(signal) or "://"):
        answer = f"with no http:// in front, the endpoint is taken to use TLS. {answer}"
    return words.first_line(answer, 500)
