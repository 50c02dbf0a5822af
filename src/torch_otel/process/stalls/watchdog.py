"""Notices that a rank makes no progress.

It reads what our thread already knows. It calls no device API and takes no lock of training's.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from torch_otel.process.state import RankState

_LONGEST_PAUSE_S = 1800.0
_ANSWER_WAIT_S = 2.0


class Watchdog:
    """Says when a stall is due. Only the driving thread's progress, and its device's, counts."""

    def __init__(
        self, state: RankState, timeout: float, now: float, ask_device: Callable[[], bool]
    ) -> None:
        """`ask_device` starts a probe and doesn't wait for it. It is False where there is no device."""
        self._state, self._setting, self._began = state, timeout, now
        self._ask_device = ask_device
        self._asked_at: float | None = None
        self._stalled_since = self._next_report = 0.0

    @property
    def timeout(self) -> float:
        """NCCL's own watchdog aborts a rank without warning, so we must have spoken before it does."""
        aborts = (each.group.device_timeout for each in list(self._state.calls.groups.values()))
        return min([self._setting, *(seconds / 2 for seconds in aborts if seconds)])

    @property
    def progress_at(self) -> float:
        state = self._state
        return max(self._host_progress_at(), state.device_active_at, state.resumed_at, self._began)

    @property
    def has_left(self) -> bool:
        """A rank that has left its world and done nothing since is not stuck in training."""
        return self._state.left_world_at >= max(self._host_progress_at(), self._began)

    def due(self, now: float) -> bool:
        """True after the timeout, and then each time that the stall has doubled in length."""
        timeout, since = self.timeout, self.progress_at
        if abs(since - self._stalled_since) > 0.001:
            self._stalled_since, self._next_report = since, since + timeout
        if not timeout or now < self._next_report or self.has_left:
            self._asked_at = None
            return False
        if self._awaits_device(now):
            return False
        self._asked_at = None
        self._next_report = now + min(now - since, _LONGEST_PAUSE_S)
        return True

    def _awaits_device(self, now: float) -> bool:
        """The host may only be waiting for a device that is busy with the steps it was given."""
        if self._asked_at is None:
            self._asked_at, self._state.probed = now, None
            return self._ask_device()
        return self._state.probed is None and now - self._asked_at < _ANSWER_WAIT_S

    def _host_progress_at(self) -> float:
        state = self._state
        active_at, driver = state.active_at.copy(), state.position.thread
        if driver is not None and (driver.is_main or driver.id in sys._current_frames()):
            return active_at.get(driver, 0.0)
        # With no steps, any thread may be the one that matters, unless the main one is held up.
        latest = max(active_at.values(), default=0.0)
        for call in list(state.calls.unfinished.values()):
            if call.thread.is_main and call.in_flight and (call.blocking or call.awaited):
                return active_at.get(call.thread, latest)
        for work in list(state.running.values()):
            if work.thread.is_main and work.kind == "operation":
                return active_at.get(work.thread, latest)
        return latest


class Prober:
    """Asks the device on a thread that nothing waits for, since a wedged driver may never answer."""

    def __init__(self, probe: Callable[[], object], on_answer: Callable[[], object]) -> None:
        self._probe, self._on_answer = probe, on_answer
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="torch-otel-probe", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        self._probe()
        self._on_answer()
