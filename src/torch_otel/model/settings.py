"""Settings, from keywords first and `OTEL_PYTHON_TORCH_*` variables second."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

MOST_PROFILED_STEPS = 50
PREFIX = "OTEL_PYTHON_TORCH_"
LAUNCHER = "opentelemetry.instrumentation.auto_instrumentation"
"""Where this module is loaded, it has made the providers, from the same settings as ours."""
RUNNER_NOTES = "_TORCH_OTEL_RUNNER_NOTES"
RUNNER_SIGNALS = "_TORCH_OTEL_RUNNER_SIGNALS"


class Settings(NamedTuple):
    """Fixed for the life of a session. docs/reference/settings.md is made from this."""

    trace_first: int = 20
    """Trace the first N steps."""
    trace_every: int = 101
    """Then every Nth. 1 is all and 0 is none. 101 is prime, so traced steps don't keep coinciding with work
    that runs every 10 or 100 steps."""
    trace_ranks: int = 64
    """Most ranks in one trace. A larger job splits a step into linked traces."""
    stall_timeout: float = 60
    """Seconds without progress before a `stall` span. On NCCL, at most half of the group's timeout. 0 is
    off."""
    device_timing_every: int = 11
    """On a GPU, time the collectives that overlap compute in traced steps and every Nth. Phases, waits and
    the collectives that block compute are timed in every step. 0 is no device timing."""
    run_id: str | None = None
    """A name that may outlive restarts. Without one, a run is known by its attempt id."""
    output_dir: str = "torch-otel-runs"
    """Where file export makes a folder per run."""
    output_limit: float = 256
    """Megabytes of files per process. At the limit old traces go, and old steps are rolled up."""
    tap: str = "auto"
    """`hooks` (torch 2.14+) or `dispatcher`. `auto` takes hooks where they exist."""
    stack_sample_rate: float = 4
    """Samples of the training thread's stack a second, up to 100. 0 is off."""
    peak_flops: float | None = None
    """One device's operations a second, such as `989e12`, for utilization. Without it, the device's model
    says."""
    progress_every: float = 3
    """Seconds after which untraced steps' figures go out on a `progress` span. 0 leaves them for the next
    traced step, or until there are 1,024."""
    export_text: str = "scrubbed"
    """How much of exception messages and source lines is exported: `scrubbed`, `none` or `all`."""
    checks: str = "on"
    """The checks of correctness: `on`, `off`, or `values`, which also exports the loss."""
    profile_steps: str | None = None
    """Up to 50 steps to profile on every rank, such as `100-102`. The first that can be is 1."""
    serve_url: str | None = None
    """Where `torch-otel serve` is, for a job that sends through a Collector and is to be profiled on request.
    Its token goes in `OTEL_EXPORTER_OTLP_HEADERS`."""

    def schedules(self, number: int) -> bool:
        """Whether step or interval `number` is due to be traced."""
        every = self.trace_every
        return number < self.trace_first or (every > 0 and number % every == 0)

    def times_overlapped_calls(self, number: int) -> bool:
        """Whether step `number` spends device events on calls that don't block compute."""
        every = self.device_timing_every
        return every > 0 and (number % every == 0 or self.schedules(number))


class _Rule(NamedTuple):
    expected: str
    types: tuple[type, ...]
    parse: Callable[[Any], Any]
    holds: Callable[[Any], bool]


def _one_of(*words: str) -> _Rule:
    expected = f"{', '.join(words[:-1])} or {words[-1]}"
    return _Rule(expected, (str,), lambda s: s.strip().lower(), lambda s: s in words)


def step_range(text: str) -> range:
    """Such as `100-102`, or `100`. It is empty for any other text."""
    found = re.fullmatch(r"\s*(\d{1,18})\s*(?:[-:\u2013]\s*(\d{1,18})\s*)?", text, re.ASCII)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)


_COUNT = _Rule("a whole number, 0 or more", (int,), int, lambda n: n >= 0)
_SECONDS = _Rule("seconds, 0 or more", (int, float), float, lambda s: 0 <= s < math.inf)
_RULES = {
    "trace_first": _COUNT,
    "trace_every": _COUNT,
    "trace_ranks": _Rule("a whole number, 1 or more", (int,), int, lambda n: n >= 1),
    "stall_timeout": _SECONDS,
    "progress_every": _SECONDS,
    "device_timing_every": _COUNT,
    "run_id": _Rule("1 to 200 characters", (str,), str.strip, lambda s: 0 < len(s) <= 200),
    "output_dir": _Rule("a folder's path", (str, os.PathLike), os.fspath, bool),
    "output_limit": _Rule("megabytes, above 0", (int, float), float, lambda n: 0 < n < math.inf),
    "tap": _one_of("auto", "hooks", "dispatcher"),
    "export_text": _one_of("scrubbed", "none", "all"),
    "checks": _one_of("on", "off", "values"),
    "profile_steps": _Rule(
        f"a range of up to {MOST_PROFILED_STEPS} steps, such as 100-102",
        (str,),
        str.strip,
        lambda text: 0 < len(step_range(text)) <= MOST_PROFILED_STEPS,
    ),
    "serve_url": _Rule(
        "a URL, such as http://node0:4319",
        (str,),
        str.strip,
        lambda url: url.lower().startswith(("http://", "https://")),
    ),
    "stack_sample_rate": _Rule(
        "samples a second, from 0 to 100", (int, float), float, lambda n: 0 <= n <= 100
    ),
    "peak_flops": _Rule(
        "operations a second, such as 989e12", (int, float), float, lambda n: 1e6 <= n < math.inf
    ),
}
export_text = "scrubbed"
"""The session's. Exporters need it too, and the SDK makes them with no arguments."""
_warned: set[tuple[str, str]] = set()


def load(keywords: Mapping[str, object] | None = None) -> Settings:
    """A bad keyword raises. A bad variable warns, since the job must still start."""
    values = {name: _keyword(name, v) for name, v in (keywords or {}).items() if v is not None}
    for name, rule in _RULES.items():
        variable = PREFIX + name.upper()
        text = os.environ.get(variable, "").strip()
        if name in values or not text:
            continue
        try:
            values[name] = _parse(rule, text)
        except ValueError:
            if (variable, text) not in _warned:
                _warned.add((variable, text))
                default = Settings._field_defaults[name]
                logging.getLogger("torch_otel").warning(
                    "%s=%r is not %s; using the default, %s", variable, text, rule.expected, default
                )
    return Settings(**values)


def unknown_variables() -> list[str]:
    known = {PREFIX + name.upper() for name in _RULES}
    return sorted(name for name in os.environ if name.startswith(PREFIX) and name not in known)


def _keyword(name: str, value: object) -> Any:
    if name not in _RULES:
        raise TypeError(f"unknown setting {name!r}; the settings are {', '.join(_RULES)}")
    rule = _RULES[name]
    problem = f"{name} must be {rule.expected}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, rule.types):
        raise TypeError(problem)
    try:
        return _parse(rule, value)
    except ValueError:
        raise ValueError(problem) from None


def _parse(rule: _Rule, raw: object) -> Any:
    value = rule.parse(raw)
    if not rule.holds(value):
        raise ValueError(raw)
    return value
