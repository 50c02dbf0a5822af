"""A device with one queue and a clock of its own, which runs only when the test lets it."""

import threading

from torch_otel.capture.memory import Reading


class FakeDevice:
    def __init__(self):
        self.queued_ms = self.done_ms = 0.0
        self.has_context, self.is_capturing = True, False
        self.events = self.calls = 0
        self.threads = set()

    def enqueue(self, seconds):
        self.queued_ms += seconds * 1000

    def catch_up(self):
        self.done_ms = self.queued_ms

    def current(self):
        return 0 if self.has_context else None

    def capturing(self):
        return self.is_capturing

    def event(self):
        self.events += 1
        return FakeEvent(self)

    def memory(self):
        self.use()
        return Reading({"device_allocated": 5, "device_peak": 7}, {"device_reserved": 9})

    def use(self):
        assert self.has_context, "this would make a context"
        assert not self.is_capturing, "this would break the capture"
        self.calls += 1
        self.threads.add(threading.current_thread())


class FakeEvent:
    def __init__(self, device):
        self.device, self.at_ms = device, None

    def record(self):
        self.device.use()
        self.at_ms = self.device.queued_ms

    def query(self):
        self.device.use()
        return self.at_ms <= self.device.done_ms

    def elapsed_time(self, later):
        assert self.query(), "this would wait for the device"
        assert later.query(), "this would wait for the device"
        return later.at_ms - self.at_ms
