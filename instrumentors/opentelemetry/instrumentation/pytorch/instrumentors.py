"""The entry points. Each waits for its library's import, and loads nothing of its own before."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import Any, ClassVar

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor
from opentelemetry.instrumentation.pytorch.base import INSTRUMENTS, Instrumentor

from torch_otel import probe
from torch_otel.probe import Probe


class _Bundled(Instrumentor):
    module: ClassVar[str]
    """Its `install(probe)` holds the patch points."""

    def install(self, probe: Probe, library: Any) -> None:
        importlib.import_module(f"{__package__}.{self.module}").install(probe)


class C10dInstrumentor(_Bundled):
    """Process groups, their collectives and transfers, and the job's waits for those."""

    module = "c10d"


class DDPInstrumentor(_Bundled):
    """DistributedDataParallel's constructor, forward pass, statistics and buckets."""

    module = "ddp"


class LoopInstrumentor(_Bundled):
    """Steps and their phases, loaders, FSDP, pipelines, DeepSpeed, checkpoints, compilation and trainers."""

    module = "loop"


class NVMLInstrumentor(_Bundled):
    """The health of this rank's GPU, where `nvidia-ml-py` is installed."""

    module = "nvml"


class WaitCounterInstrumentor(_Bundled):
    """Torch's own wait counters."""

    module = "wait_counters"


class TorchRecInstrumentor(_Bundled):
    """TorchRec's planner, estimators and pipelines."""

    library = "torchrec"
    module = "torchrec"


class TorchTNTInstrumentor(_Bundled):
    """The steps and epochs of TorchTNT's loops."""

    library = "torchtnt.framework"
    module = "torchtnt"


class PyTorchInstrumentor(BaseInstrumentor):
    """Every instrumentor that is installed. It never sets up an SDK.

    It takes `tracer_provider`, `meter_provider` and the settings as keywords.
    """

    def instrumentation_dependencies(self) -> Collection[str]:
        return INSTRUMENTS

    @property
    def is_instrumented_by_opentelemetry(self) -> bool:
        return probe.is_active()

    def instrument(self, **kwargs: Any) -> None:
        self._is_instrumented_by_opentelemetry = False  # the parts know which of them are
        super().instrument(**kwargs)

    def uninstrument(self, **kwargs: Any) -> None:
        self._uninstrument()

    def _instrument(self, **kwargs: Any) -> None:
        probe.attach(kwargs)

    def _uninstrument(self, **kwargs: Any) -> None:
        probe.stop()
