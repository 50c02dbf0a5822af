"""Finds the instrumentors, ours and third parties', and starts and stops them together."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from torch_otel.capture.guard import warn_once
from torch_otel.lifecycle import session
from torch_otel.model import settings

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_PACKAGE = "opentelemetry.instrumentation.pytorch"
_REQUIREMENT = r"(?i)opentelemetry[-_.]instrumentation[-_.]pytorch(?![\w.-])"


def start(keywords: dict[str, Any]) -> session.Session | None:
    """`instrument()`, short of setting up the SDK. Returns the session if it is a new one."""
    wanted, running = settings.load(keywords), session.current
    if running is not None:
        if any(getattr(wanted, n) != getattr(running.options.settings, n) for n in keywords):
            warn_once("already instrumented, so these keywords of instrument() have no effect")
        keywords = {}
    attach(keywords)
    if session.current is None or running is not None:
        return None
    session.current.options.sets_up_sdk, session.current.options.inherited = True, keywords
    return session.current


def finish_child(error: BaseException) -> None:
    """`mp.spawn` swallows the exception that ends a child, so no exit handler would see it."""
    if session.current and session.current.started:
        session.current.started.finish(error, exiting=True)


def attach(options: dict[str, Any]) -> None:
    disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").lower().split(",")
    for name, instrumentor in instrumentors().items():
        wanted = {name.lower(), "*"}.isdisjoint(map(str.strip, disabled))
        if wanted and not instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.instrument(skip_dep_check=True, **options)


def stop() -> None:
    active = list(session.current.users) if session.current else []
    session.finish_if_last(set(active))
    for instrumentor in reversed(active):
        instrumentor.uninstrument()


def instrumentors() -> dict[str, Any]:
    """By entry point, ours first. A third party's is one whose package depends on this one."""
    from importlib.metadata import entry_points

    points = sorted(entry_points(group="opentelemetry_instrumentor"), key=lambda point: point.name)
    found = {point.name: point.load()() for point in points if point.module == _PACKAGE}
    for point in points:
        if point.name not in found and _depends_on_us(point):
            try:
                kind = point.load()
                if any(base.__module__.startswith(f"{_PACKAGE}.") for base in kind.__mro__):
                    found[point.name] = kind()
            except Exception as error:
                warn_once(f"the instrumentor {point.name} is left out: {error!r}")
    return found


def _depends_on_us(point: EntryPoint) -> bool:
    """Loading every instrumentor to look at its class would import Flask, Django and the rest."""
    requirements = point.dist.requires if point.dist else None
    return any(re.match(_REQUIREMENT, requirement) for requirement in requirements or ())
