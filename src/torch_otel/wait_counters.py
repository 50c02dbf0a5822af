"""Where pickles made by earlier releases look for a wait counter."""

from torch_otel.capture.wait_counters import WaitCounter, wait_counter

__all__ = ["WaitCounter", "wait_counter"]
