"""The base class of every instrumentor, ours and third parties'."""

from __future__ import annotations

import abc
import importlib
from collections.abc import Collection
from typing import Any, ClassVar

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from torch_otel.probe import Probe

INSTRUMENTS = ("torch >= 2.8",)


class Instrumentor(BaseInstrumentor):
    """Instruments one library, once the job imports it. Give `library` and `install`.

    Register a subclass as an `opentelemetry_instrumentor` entry point, in a package that depends on
    this one. The launcher and `torch_otel.instrument()` then start it, and `uninstrument()` stops it.
    Its module must not import the library, since the launcher loads it into every Python process.
    """

    library: ClassVar[str] = "torch"
    """The module to wait for."""

    @abc.abstractmethod
    def install(self, probe: Probe, library: Any) -> None:
        """Observe the library's calls. It runs on the thread that imports the library."""

    def instrumentation_dependencies(self) -> Collection[str]:
        return INSTRUMENTS

    def _instrument(self, **kwargs: Any) -> None:
        probe = self._probe = Probe(self, kwargs)
        self.patches = probe.patches

        def attach(torch: object) -> None:
            importlib.import_module(f"{__package__}.process").attach(probe)

        probe.when_imported("torch", attach)
        probe.when_imported(self.library, lambda library: self.install(probe, library))

    def _uninstrument(self, **kwargs: Any) -> None:
        self._probe.close()
