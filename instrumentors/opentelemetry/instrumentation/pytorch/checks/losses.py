"""Whether the loss is finite: since when it has not been, and which line computed it."""

from __future__ import annotations

import dis
import functools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.checks import values

from torch_otel.model import names
from torch_otel.model.records import Place
from torch_otel.probe import Probe

_AS_FLOAT: dict[Any, Callable[[bytes], tuple[float]]] = {
    torch.float64: struct.Struct("d").unpack,
    torch.float32: struct.Struct("f").unpack,
    torch.float16: struct.Struct("e").unpack,
    torch.bfloat16: lambda half: struct.unpack("<f", b"\0\0" + half),
}
_TOLD_UNTIL, _MOST_SITES = 16, 8
_VARIABLES = ("NAME", "FAST", "GLOBAL", "DEREF")

Site = tuple[CodeType, int, int]
"""Where `backward` was called: the code, the instruction and the line."""


@dataclass
class _Spell:
    """Of one place's losses. It is open while none of them is finite."""

    began: int
    latest: int
    since: int | None = None

    @property
    def lasted(self) -> int:
        return 0 if self.since is None else self.latest - self.since + 1


class Losses:
    """Each call of `backward` is followed apart, since a GAN's other loss may stay finite."""

    def __init__(self, probe: Probe, reader: values.Values) -> None:
        self._probe, self._reader = probe, reader
        self._spells: dict[Site | None, _Spell] = {}
        self._exports_values = probe.settings.checks == "values"

    def add(self, step: int, loss: Any) -> None:
        if not self._reader.is_waiting and (raw := values.scalar_on_host(loss)):
            if as_float := _AS_FLOAT.get(loss.dtype):
                self._take(step, as_float, None, raw)
            return
        loss = values.plain(loss)
        if loss is None or loss.numel() != 1 or loss.dtype not in _AS_FLOAT:
            return
        if region := values.region_of(loss):
            site = self._site() if region.device >= 0 else None  # the value comes too late for it
            take = functools.partial(self._take, step, _AS_FLOAT[loss.dtype], site)
            self._reader.read([region], take)

    def _site(self) -> Site | None:
        frame = self._probe.users_frame()
        return frame and (frame.f_code, frame.f_lasti, frame.f_lineno)

    def _take(
        self, step: int, as_float: Callable[[bytes], tuple[float]], site: Site | None, raw: bytes
    ) -> None:
        if math.isfinite(value := as_float(raw)[0]):
            if self._exports_values:
                self._probe.measure(names.LOSS, value, {})
            if self._spells and any(spell.lasted for spell in self._spells.values()):
                self._close(step, site or self._site())
            return
        site = site or self._site()
        spell = self._spells.pop(site, None)
        # Under accumulation, the other passes of the step in which it began were still finite.
        if spell is None or (spell.since is None and spell.latest < step - 1):
            spell = _Spell(step, step)
        elif spell.since is None:
            spell.began = spell.latest
        spell.latest, spell.since = step, step if spell.since is None else spell.since
        self._spells = {**dict(list(self._spells.items())[-_MOST_SITES:]), site: spell}
        if spell.lasted <= _TOLD_UNTIL:
            self._tell()

    def _close(self, step: int, site: Site | None) -> None:
        opened = {at: spell for at, spell in self._spells.items() if spell.lasted}
        over = [s for at, s in opened.items() if at == site or s.latest < step - _TOLD_UNTIL]
        for spell in over:
            spell.since = None
        if over:
            self._tell()

    def _tell(self) -> None:
        site, spell = max(reversed(self._spells.items()), key=lambda each: each[1].lasted)
        entry = {"step": spell.began, "lasted": spell.lasted, "place": site and _made_at(*site)}
        self._probe.process.observe("losses", [entry])


@functools.lru_cache(maxsize=16)
def _made_at(code: CodeType, called_at: int, line: int) -> Place:
    """The line that last set the variable which `backward` was given, or else that of the call."""
    lines = {at: n for start, end, n in code.co_lines() for at in range(start, end, 2)}
    earlier = [each for each in dis.get_instructions(code) if each.offset <= called_at]

    def names_in(action: str, instruction: dis.Instruction) -> tuple[str, ...]:
        if not instruction.opname.startswith(tuple(f"{action}_{each}" for each in _VARIABLES)):
            return ()
        return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)

    own = [each for each in earlier if lines[each.offset] == line]
    marks = [i for i, each in enumerate(own) if each.argval in ("backward", "scale")]
    # As in `scaler.scale(loss)` and `engine.backward(loss)`, or else `loss.backward()`.
    beside = [*own[marks[0] + 1 : marks[0] + 2], *own[marks[0] - 1 : marks[0]]] if marks else []
    if name := next((name for each in beside for name in names_in("LOAD", each)), None):
        reads = {lines[each.offset] for each in earlier if name in names_in("LOAD", each)}
        sets = [lines[each.offset] for each in earlier if name in names_in("STORE", each)]
        line = next((n for n in reversed(sets) if n and n not in reads), line)  # not `loss /= n`
    return Place(code.co_filename, line, code.co_name)
