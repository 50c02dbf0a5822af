"""What a thread is doing, as far as its stack shows. The names in here are those of torch 2.8 to 2.16."""

from __future__ import annotations

import dis
import functools
import itertools
import os
import re
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

from torch_otel.capture.system import places
from torch_otel.model import names
from torch_otel.model.records import Place

ON_DEVICE = "on_device"
"""It waits for the device's earlier work."""
USUAL = ("importing", "communicating")
"""Every job does these as it starts."""
_COPY_BACK, _METHODS = {"cpu", "tolist"}, ("LOAD_METHOD", "LOAD_ATTR")
_READS = re.compile(r"_*(im|url)?(read|open|recv|seek|download|request|get_object|load$)")
_FETCHERS = os.path.join("data", "_utils", "fetch.py")
_DISTRIBUTED = os.path.join("torch", "distributed", "")
_PASSES_ON = re.compile(r"dumps|_?(send|recv)_bytes|rebuild_.*|reduce_(tensor|storage)")


class Detail(NamedTuple):
    """Finer than an activity, such as one of `names.LOADING`. Its place may be in a library."""

    name: str
    place: Place


def of_thread(ident: int) -> tuple[Place, Place, Detail | None] | None:
    """Its line, the line that called the model which it is in, and any more that is known."""
    frame = places.working_frame(ident)
    if frame is None or (place := places.innermost(frame)) is None:
        return None
    return place, places.outside_the_model(frame) or place, detail_of(frame)


def detail_of(frame: FrameType) -> Detail | None:
    if frame.f_lineno in _lines_that_copy_back(frame.f_code):
        copying = Detail(names.COPYING_BACK, places.innermost(frame) or places.at(frame))
        return _named_by_a_caller(frame) or copying
    return _named_by_a_caller(frame)


@functools.lru_cache(maxsize=256)
def _lines_that_copy_back(code: CodeType) -> set[int | None]:
    """These methods wait for the device in C++, so only the line that calls them shows it."""
    if _COPY_BACK.isdisjoint(code.co_names):
        return set()
    calls = [
        each.offset
        for each in dis.get_instructions(code)
        if each.opname in _METHODS and each.argval in _COPY_BACK
    ]
    return {line for start, end, line in code.co_lines() if any(start <= at < end for at in calls)}


def _named_by_a_caller(frame: FrameType) -> Detail | None:
    stack = [each for each, _ in itertools.islice(traceback.walk_stack(frame), places.DEEPEST)]
    for depth, each in enumerate(stack):
        file, function = each.f_code.co_filename, each.f_code.co_name
        if function == "fetch" and file.endswith(_FETCHERS):
            return _loading(stack[:depth], each)
        if name := _name_of(file, function, stack[:depth]):
            return Detail(name, places.innermost(frame) or places.at(each))
    return None


def _name_of(file: str, function: str, inner: list[FrameType]) -> str | None:
    if file.startswith("<frozen importlib"):
        return "importing"
    if not places.is_plumbing(file):
        return None
    if function in ("_feed", "_try_get_data"):  # a worker's queue, and the loader that reads it
        is_busy = any(_PASSES_ON.fullmatch(each.f_code.co_name) for each in inner)
        return "handing_over" if is_busy else None
    if function in ("_read_back", "synchronize"):
        return ON_DEVICE
    if function == "format_stack":
        return "recording_stacks"
    is_innermost = all(places.is_plumbing(each.f_code.co_filename) for each in inner[:8])
    return "communicating" if _DISTRIBUTED in file and len(inner) < 8 and is_innermost else None


def _loading(inner: list[FrameType], fetch: FrameType) -> Detail:
    working = (each for each in inner if not places.is_plumbing(each.f_code.co_filename))
    place = places.at(next(working, inner[-1] if inner else fetch))
    if fetch.f_lineno == max(line or 0 for *_, line in fetch.f_code.co_lines()):
        return Detail("collating", place)  # that is the last thing that a fetcher does
    is_reading = any(_READS.match(each.f_code.co_name) for each in inner)
    return Detail("reading" if is_reading else "transforming", place)
