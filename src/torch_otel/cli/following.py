"""What `run` does about findings while the job runs: export them, run the hook, and stop a hung job."""

from __future__ import annotations

import time

from torch_otel.report.sources.attempts import Loaded

_EXIT_WAIT_S = 1.0
_HOOK_WAIT_S = 3.0


class Follower:
    """One thread at a time may call it."""

    def __init__(self, on_finding: str | None, stop_hung_after: float | None) -> None:
        from torch_otel.live import (  # they need the SDK, and `report` doesn't
            hook,
            publishing,
            tracker,
        )

        self._hook = None if on_finding is None else hook.Hook(on_finding)
        self._publisher, self._tracker = publishing.Publisher(), tracker.Tracker()
        self._stop_hung_after = stop_hung_after
        self._heard: tuple[int, float] = 0, time.monotonic()
        self.should_stop = False

    @classmethod
    def if_needed(cls, on_finding: str | None, stop_hung_after: float | None) -> Follower | None:
        from torch_otel.export import otlp

        has_endpoint = any(map(otlp.endpoint, ("traces", "metrics", "logs")))
        is_needed = has_endpoint or on_finding is not None or stop_hung_after
        return cls(on_finding, stop_hung_after) if is_needed else None

    def look(self, loaded: Loaded, *, is_over: bool = False) -> None:
        from torch_otel.live import signals
        from torch_otel.live.tracker import Verdict

        run, now = loaded.run, time.monotonic()
        if run.spans != self._heard[0]:
            self._heard = run.spans, now
        verdict = Verdict.of(loaded, 0.0)
        changes = self._tracker.update(verdict, now, is_over=is_over)
        # Other hosts' ranks may be writing to their own disks, and then the verdict is for `serve` to give.
        if not run.missing_ranks:
            self._publisher.show("", run.job["service"], signals.points(verdict, self._tracker))
        for change in changes:
            if not run.missing_ranks:
                self._publisher.tell(change)
            if self._hook:
                self._hook.tell(change)
        if self._stop_hung_after and verdict.stalled_s:
            is_hung = any(c.finding["kind"] in ("hang", "mismatch") for c in self._tracker.open)
            hung_s = verdict.stalled_s + now - self._heard[1]
            self.should_stop = is_hung and hung_s >= self._stop_hung_after

    def finish(self) -> None:
        self._publisher.flush(_EXIT_WAIT_S)
        if self._hook:
            self._hook.wait(_HOOK_WAIT_S)
