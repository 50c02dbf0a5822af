"""OpenTelemetry instrumentors for PyTorch, TorchRec and TorchTNT."""

from opentelemetry.instrumentation.pytorch.base import Instrumentor
from opentelemetry.instrumentation.pytorch.instrumentors import (
    C10dInstrumentor,
    DDPInstrumentor,
    LoopInstrumentor,
    NVMLInstrumentor,
    PyTorchInstrumentor,
    TorchRecInstrumentor,
    TorchTNTInstrumentor,
    WaitCounterInstrumentor,
)

from torch_otel.probe import Call, Probe

__all__ = [
    "C10dInstrumentor",
    "Call",
    "DDPInstrumentor",
    "Instrumentor",
    "LoopInstrumentor",
    "NVMLInstrumentor",
    "Probe",
    "PyTorchInstrumentor",
    "TorchRecInstrumentor",
    "TorchTNTInstrumentor",
    "WaitCounterInstrumentor",
]
