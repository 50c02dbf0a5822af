"""The entry points. Each waits for its library's import, and loads nothing of its own before."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import Any, ClassVar

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from torch_otel import api
from torch_otel.capture.patches import Patches
from torch_otel.lifecycle import session

_INSTRUMENTS = ("torch >= 2.8",)


class _LazyInstrumentor(BaseInstrumentor):
    library: ClassVar[str] = "torch"
    module: ClassVar[str]
    """Its `install(patches, runtime)` holds the patch points."""

    def instrumentation_dependencies(self) -> Collection[str]:
        return _INSTRUMENTS

    def _instrument(self, **kwargs: Any) -> None:
        joined = session.join(self, kwargs)
        patches = self.patches = Patches()

        def install(library: object) -> None:
            importlib.import_module(f"{__package__}.process").attach(joined.runtime)
            importlib.import_module(f"{__package__}.{self.module}").install(patches, joined.runtime)

        patches.when_imported(self.library, install)

    def _uninstrument(self, **kwargs: Any) -> None:
        session.finish_if_last({self})
        self.patches.undo()
        session.leave(self)


class C10dInstrumentor(_LazyInstrumentor):
    module = "c10d"


class DDPInstrumentor(_LazyInstrumentor):
    module = "ddp"


class LoopInstrumentor(_LazyInstrumentor):
    module = "loop"


class WaitCounterInstrumentor(_LazyInstrumentor):
    module = "wait_counters"


class TorchRecInstrumentor(_LazyInstrumentor):
    library = "torchrec"
    module = "torchrec"


class TorchTNTInstrumentor(_LazyInstrumentor):
    library = "torchtnt.framework"
    module = "torchtnt"


class PyTorchInstrumentor(BaseInstrumentor):
    """All of the above. It takes `tracer_provider`, `meter_provider` and the settings as keywords.

    It never sets up an SDK.
    """

    def instrumentation_dependencies(self) -> Collection[str]:
        return _INSTRUMENTS

    @property
    def is_instrumented_by_opentelemetry(self) -> bool:
        return session.current is not None

    def instrument(self, **kwargs: Any) -> None:
        self._is_instrumented_by_opentelemetry = False  # the parts know which of them are
        super().instrument(**kwargs)

    def uninstrument(self, **kwargs: Any) -> None:
        self._uninstrument()

    def _instrument(self, **kwargs: Any) -> None:
        api.attach(kwargs)

    def _uninstrument(self, **kwargs: Any) -> None:
        api.uninstrument()
