"""A rank that is killed or frozen can't say so. It leaves a note, and its launcher speaks for it."""

from __future__ import annotations

import json
import os
import threading
from pathlib import Path
from typing import NamedTuple

from torch_otel.capture import black_box
from torch_otel.capture.black_box import BlackBox, Entry
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.system import memory
from torch_otel.export import sdk
from torch_otel.lifecycle.options import Options
from torch_otel.model import names
from torch_otel.model.clock import read_epoch_ns
from torch_otel.model.identity import Identity
from torch_otel.model.records import Attributes, Failure
from torch_otel.process.spans.writer import Planned, SpanWriter
from torch_otel.process.steps.recent_work import Trail
from torch_otel.process.worker import force_flush

_LOOK_EVERY_S = 1.0
_LEAST_SILENT_LOOKS = 3
_MOST_CALLS = 64


class Stop(NamedTuple):
    """Someone told the rank to end, so how it then ended is a consequence."""

    by: str
    """`launcher`, or `signal` for a preemption or Ctrl-C."""
    time: float


def leave(recorder: Recorder, note: Path) -> None:
    """In a rank, whenever its identity changes. Raises `OSError` or `ValueError`."""
    if note.exists() and _is_another_live_process(json.loads(note.read_text())[2]):
        return  # this is a script that the rank has started, with the rank's environment
    known = (
        recorder.identity._replace(secret="")._asdict(),
        memory.oom_kills(),
        os.getpid(),
        read_epoch_ns(recorder.clock),
    )
    note.write_text(json.dumps(known))
    if recorder.tape.black_box is None:
        recorder.tape.black_box = BlackBox(_box_beside(note))


class Speaker:
    """In a launcher. Its methods raise `OSError` or `ValueError` for a rank that left no note."""

    def __init__(self, options: Options) -> None:
        self._options, self._now = options, options.clock.now
        self._looks: dict[Path, tuple[float, int, bytes]] = {}
        """By note: when we last looked, for how many looks nothing has changed, and what we saw."""

    def ended(self, note: Path, exit_code: int, stop: Stop | None) -> None:
        self._looks.pop(note, None)
        kills_before = json.loads(note.read_text())[1]
        entries = black_box.entries(_box_beside(note).read_bytes())
        details: Attributes = {names.EXIT_CODE: exit_code, names.LAST_CALLS: _last_calls(entries)}
        details[names.TRAIL] = Trail.from_black_box(entries).as_text()
        if stop:
            details[names.STOPPED_BY] = stop.by
        elif kills_before is not None and (kills := memory.oom_kills()) is not None:
            details[names.OOM_KILLS] = kills - kills_before
        failure = None if stop else Failure("exit", f"exit code {exit_code}")
        start = stop.time if stop else self._now()
        self._write(note, names.RANK_EXIT, start, details, failure)

    def look_at(self, note: Path) -> None:
        """Call it often for a live rank. It counts its looks, since the launcher may be paused too."""
        now, (looked_at, silent, before) = self._now(), self._looks.get(note, (0.0, 0, None))
        if now - looked_at < _LOOK_EVERY_S:
            return
        beats, timeout = black_box.heartbeat(found := _box_beside(note).read_bytes())
        silent = silent + 1 if found == before and beats and timeout else 0
        self._looks[note] = now, silent, found
        if silent == max(round(timeout / _LOOK_EVERY_S), _LEAST_SILENT_LOOKS):
            seconds = silent * _LOOK_EVERY_S
            details = {names.STALL_UNRESPONSIVE: True, names.STALL_DURATION: seconds}
            history = {names.STALL_HISTORY: _last_calls(black_box.entries(found))}
            self._write(note, names.STALL, now - seconds, {**details, **history}, None)

    def _write(
        self, note: Path, name: str, start: float, details: Attributes, failure: Failure | None
    ) -> None:
        identity, _, _, epoch_ns = json.loads(note.read_text())
        rank = Identity(**identity)
        if self._options.sets_up_sdk:
            sdk.set_up(self._options.settings)
        writer = SpanWriter(self._options.tracer_provider, self._options.clock, epoch_ns)
        details = {**details, **rank.placement(), **rank.launch(), **rank.span_attributes()}
        ids = writer.new_id(128), writer.new_id(), 0
        writer.read_clock()
        writer.write(Planned(name, *ids, start, self._now(), details, failure, forced=True))
        threading.Thread(target=force_flush, args=(writer.provider,), daemon=True).start()


def _is_another_live_process(pid: int) -> bool:
    return pid != os.getpid() and Path(f"/proc/{pid}").exists()


def _box_beside(note: Path) -> Path:
    return note.with_name(note.name + ".calls")


def _last_calls(entries: list[Entry]) -> list[str]:
    """As `pytorch.stall.history` has them."""
    calls: list[Attributes] = []
    for (what, *words), sequence, size in entries:
        if what == "call" and len(words) > 4:
            call = {"operation": words[0], "group": words[1], "sequence": sequence, "size": size}
            optional = {"dtype": words[2], "sparse": bool(words[3])}
            calls.append(call | {name: value for name, value in optional.items() if value})
        elif what == "rejected":
            del calls[-1:]
    return list(map(json.dumps, calls[-_MOST_CALLS:]))
