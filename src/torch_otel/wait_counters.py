"""Where the earliest pickles look for a wait counter."""

from torch_otel.capture.wait_counters import wait_counter

__all__ = ["wait_counter"]
