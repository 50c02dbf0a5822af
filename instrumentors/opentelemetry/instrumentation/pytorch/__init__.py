"""OpenTelemetry instrumentors for PyTorch, TorchRec and TorchTNT."""

from opentelemetry.instrumentation.pytorch.instrumentors import (
    C10dInstrumentor,
    DDPInstrumentor,
    LoopInstrumentor,
    PyTorchInstrumentor,
    TorchRecInstrumentor,
    TorchTNTInstrumentor,
    WaitCounterInstrumentor,
)

__all__ = [
    "C10dInstrumentor",
    "DDPInstrumentor",
    "LoopInstrumentor",
    "PyTorchInstrumentor",
    "TorchRecInstrumentor",
    "TorchTNTInstrumentor",
    "WaitCounterInstrumentor",
]
