"""The type of each attribute that the report computes with.

A pipeline or a backend may store numbers and arrays as text. Such a value is converted where it has
only one meaning, and refused by name otherwise: compared as it is, it would change the verdict.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from torch_otel.model import names


def _number(value: Any) -> float:
    number = json.loads(value) if type(value) is str else value
    if type(number) not in (int, float) or not math.isfinite(number):
        raise ValueError
    return number  # type: ignore[no-any-return]


def _integer(value: Any) -> int:
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    if (number := _number(value)) != int(number):
        raise ValueError
    return int(number)


def _flag(value: Any) -> bool:
    return {"true": True, "false": False, "1": True, "0": False}[str(value).strip().lower()]


def _text(value: Any) -> str:
    if type(value) not in (str, int):
        raise ValueError
    return str(value)


def _list_of(convert: Callable[[Any], Any], *usual: type) -> Callable[[Any], list[Any]]:
    def read(value: Any) -> list[Any]:
        items = json.loads(value) if type(value) is str else value
        if type(items) is not list:
            raise ValueError
        return items if set(map(type, items)).issubset(usual) else list(map(convert, items))

    return read


_TIERS = f"{re.escape(names.PLAN_PREFIX)}(hbm|ddr|ssd|cost)[.]"
_TABLE = re.escape(names.TABLE_PREFIX)
_LOADER = re.escape(names.RUN_LOADER)


def _named(*listed: str, patterns: tuple[str, ...] = ()) -> re.Pattern[str]:
    """A name that ends in a dot stands for all the names under it."""
    exact = (re.escape(name) + (".+" if name.endswith(".") else "") for name in listed)
    return re.compile("|".join((*exact, *patterns)))


Type = tuple[str, Callable[[Any], Any]]
"""What to call it, and how to read it."""
TEXTS: Type = "a list of texts", _list_of(_text, str)
INTEGERS: Type = "a list of integers", _list_of(_integer, int)
NUMBERS: Type = "a list of numbers", _list_of(_number, int, float)

# fmt: off
_TYPES: tuple[tuple[str, Callable[[Any], Any], re.Pattern[str]], ...] = (
    ("an integer", _integer, _named(
        names.RUN_STEPS, names.RUN_SHADOWED, names.CLOCK_SHIFT,
        names.RANK, names.LOCAL_RANK, names.WORLD_SIZE, names.FORMAT, names.EXIT_CODE,
        names.OOM_KILLS, names.RESTART_COUNT, names.SPANS_OMITTED, names.STEP_NUMBER,
        names.STEP_GLOBAL, names.GROUP_SIZE, names.SEQUENCE, names.SIZE, names.PEER, names.ROOT,
        names.STAGE_COUNT, names.MICROBATCH_COUNT, names.STAGE_PARAMETERS, names.STAGE,
        names.MICROBATCH, names.RUN_THREADS, names.CODE_LINE, names.DDP + "bucket_cap_bytes",
        names.DDP + "total_parameter_size_bytes", names.DDP + "num_parameter_tensors",
        names.PLAN_PREFIX + "tables", names.PLAN_PREFIX + "proposals",
        patterns=(_TIERS + "max_rank", _LOADER + "(batch_size|num_workers|prefetch_factor)"),
    )),
    ("true or false", _flag, _named(
        names.STEP_PARTIAL, names.STEP_JOINED, names.SPARSE, names.GROUP_IS_LOCAL,
        names.STALL_UNRESPONSIVE, names.DDP + "find_unused_parameters", names.DDP + "static_graph",
        names.DDP + "gradient_as_bucket_view", names.DDP + "broadcast_buffers",
        patterns=(_LOADER + "(persistent_workers|pin_memory|packed)",),
    )),
    ("text", _text, _named(
        names.RUN_ID, names.ATTEMPT_ID, names.GROUP, names.GROUP_RANKS, names.OPERATION,
        names.DTYPE, names.RUN_CORES, names.HOST,
    )),
    (*TEXTS, _named(
        names.STEP_BLOCKS, names.RUN_GROUPS, names.RUN_CALLS, names.RUN_PLACES,
        names.RUN_INTERRUPTIONS, names.STALL_GROUPS, names.STALL_IN_FLIGHT, names.STALL_HISTORY,
        names.LAST_CALLS, names.RUN_OBSERVED,
    )),
    (*INTEGERS, _named(
        names.RUN_SEGMENTS, names.LOCAL_STAGES,
        names.RUN_MEMORY + "step", names.TABLE_PREFIX + "ranks",
    )),
    (*NUMBERS, _named(
        names.RUN_MEMORY, patterns=(_TIERS + "(per_rank|capacity)",),
    )),
    ("a number", _number, _named(
        names.STEP_GAP, names.BUS_BANDWIDTH, names.TIMEOUT, names.STALL_DURATION, names.STEP_ITEMS,
        names.EPOCH_THROUGHPUT, names.MEMORY + "usage.", names.MEMORY + "limit.",
        names.MEMORY_FILES, names.RUN_DURATION, names.RUN_ITEMS, names.RUN_UNMEASURED,
        names.RUN_THROTTLED, names.RUN_TIME, names.RUN_TEARDOWN, names.RUN_WARM_UP,
        names.RUN_WARM_UP_ITEMS, names.RUN_CPU_QUOTA, names.RUN_CPU_QUEUED, names.RUN_FLOPS,
        names.RUN_FLOPS_PEAK, names.RUN_FLOPS_PER_TOKEN, names.RUN_OVERHEAD, names.STALL_CPU,
        patterns=(_TIERS + "(max|mean|imbalance|required|available)", _TABLE + "(size|hbm|ddr|cost)"),
    )),
)
# fmt: on


@functools.lru_cache(maxsize=4096)
def _type_of(name: str) -> Type | None:
    return next(((said, read) for said, read, known in _TYPES if known.fullmatch(name)), None)


def typed(name: str, value: Any) -> Any:
    """Raises `ValueError` if it can't be what the name says."""
    return as_type(known, name, value) if (known := _type_of(name)) else value


def as_type(known: Type, name: str, value: Any) -> Any:
    try:
        return known[1](value)
    except (ValueError, KeyError, OverflowError, RecursionError):
        raise ValueError(f"{name} is {repr(value)[:60]}, not {known[0]}") from None
