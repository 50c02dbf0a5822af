"""Reads a trace of torch.profiler's as a stream, and sums it by operator, module and kernel.

A rank does this with its own profile, and a report with anyone's. Times are microseconds.
"""

from __future__ import annotations

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, BinaryIO

import ijson

MODULE = "nn.Module: "
COMMUNICATION = re.compile(r"nccl|rccl|^gloo:|c10d|record_param_comms|^oneccl", re.IGNORECASE)
BACKWARD = re.compile(r"autograd::|.*Backward\d*$")
OPERATOR, ANNOTATION, LAUNCH, KERNEL, COPY = "operator", "annotation", "launch", "kernel", "copy"
_KINDS = {
    **dict.fromkeys(("cpu_op", "operator", ""), OPERATOR),
    **dict.fromkeys(("user_annotation", "python_function"), ANNOTATION),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime"), LAUNCH),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), COPY),
    "kernel": KERNEL,
}
"""By category, today's and that of 2021."""
_OLD_ANNOTATION = re.compile(r".*#|(nccl|gloo):|\w+\.forward$")
_MOST_LISTED, _LONGEST_NAME, _MOST_NAMES = 24, 200, 200_000


class Events:
    """Those of one thread, or of the device, as columns."""

    def __init__(self) -> None:
        self.starts, self.ends, self.labels = array("d"), array("d"), array("I")
        self.links = array("q")
        """An operator's number in autograd, or what ties a kernel to its launch. Else -1."""

    def in_order(self) -> Sequence[int]:
        """Outer ones before those inside them."""
        order = range(len(self.starts))
        if all(a < b for a, b in pairwise(self.starts)):
            return order
        by_end = sorted(order, key=self.ends.__getitem__, reverse=True)
        by_end.sort(key=self.starts.__getitem__)
        return array("I", by_end)


class Trace:
    """Raises `ValueError` for a file that is cut or damaged."""

    def __init__(self, file: BinaryIO, path_to_events: str = "traceEvents.item") -> None:
        self.labels: dict[tuple[str, str], int] = {}
        """A number for each kind and name."""
        self.threads: dict[tuple[str, str], Events] = defaultdict(Events)
        self.device = Events()
        try:
            for event in ijson.items(file, path_to_events, use_float=True):
                if event.get("ph") == "X":
                    self._add(event)
        except (ijson.JSONError, AttributeError, KeyError, TypeError, OverflowError) as error:
            raise ValueError(str(error).partition("\n")[0]) from None

    def _add(self, event: dict[str, Any]) -> None:
        category, name = str(event.get("cat", "")).lower(), str(event["name"])[:_LONGEST_NAME]
        kind = _KINDS.get(category)
        if kind is None or (category == "python_function" and not name.startswith(MODULE)):
            return
        if kind is OPERATOR and "::" not in name and _OLD_ANNOTATION.match(name):
            kind = ANNOTATION
        elif kind is KERNEL:  # one kernel is built for many types and sizes
            name = re.split("[<(]", name.replace("(anonymous namespace)::", ""))[0].removeprefix(
                "void "
            )
        start, length = float(event["ts"]), float(event["dur"])
        if not (abs(start) < 2**58 and math.isfinite(length)) or len(self.labels) > _MOST_NAMES:
            raise ValueError("an event has an impossible time, or there are too many names")
        on_device = kind in (KERNEL, COPY)
        events = self.device if on_device else self.threads[str(event["pid"]), str(event["tid"])]
        link = (event.get("args") or {}).get(
            "Sequence number" if kind is OPERATOR else "correlation"
        )
        events.links.append(link if type(link) is int else -1)
        events.starts.append(start)
        events.ends.append(start + min(max(length, 0), 2**50))
        events.labels.append(self.labels.setdefault((kind, name), len(self.labels)))

    def summary(self) -> Iterator[dict[str, Any]]:
        """The costliest of each kind. With kernels, operators and modules get the time of their own."""
        for kind, totals in self._totals().items():
            for name, microseconds in totals.most_common(_MOST_LISTED):
                if name and microseconds > 0:
                    yield {"kind": kind, "name": name, "seconds": round(microseconds / 1e6, 7)}
            if kind == KERNEL and totals:
                yield {"kind": "all_kernels", "seconds": totals.total() / 1e6}

    def _totals(self) -> dict[str, Counter[str]]:
        labels, device = list(self.labels), self.device
        totals: dict[str, Any] = {kind: Counter() for kind in (OPERATOR, "module", KERNEL)}
        launched: dict[int, float] = defaultdict(float)
        for start, end, label, link in zip(
            device.starts, device.ends, device.labels, device.links, strict=True
        ):
            launched[link] += end - start
            if labels[label][0] is KERNEL:
                totals[KERNEL][labels[label][1]] += end - start
        modules = {label for (_, name), label in self.labels.items() if name.startswith(MODULE)}
        made_in: dict[int, str] = {}
        # Forward passes first, since they say which module a node of the backward pass is of.
        for events in sorted(self.threads.values(), key=lambda e: modules.isdisjoint(e.labels)):
            for operator, module, time in _attributed(events, labels, made_in, launched):
                totals[OPERATOR][operator] += time
                totals["module"][module] += time
        return totals


def _attributed(
    events: Events,
    labels: list[tuple[str, str]],
    made_in: dict[int, str],
    launched: dict[int, float],
) -> Iterator[tuple[str, str, float]]:
    """Time for the innermost operator and module. What an event gains, the one around it loses."""
    is_backward = [bool(BACKWARD.match(name)) for _, name in labels]
    around = [(math.inf, "", "", False)]
    for index in events.in_order():
        start, end, link = events.starts[index], events.ends[index], events.links[index]
        while around[-1][0] <= start:
            around.pop()
        outer_end, operator, module, in_backward = around[-1]
        kind, name = labels[label := events.labels[index]]
        if kind is LAUNCH:
            yield operator, module, launched.get(link, 0.0) if link >= 0 else 0.0
            continue
        end = min(end, outer_end)
        if not launched:
            yield operator, module, start - end
        if name.startswith(MODULE):
            operator, module = "", name.removeprefix(MODULE)
        elif kind is OPERATOR:
            operator, in_backward = name, in_backward or is_backward[label]
            if link >= 0 and is_backward[label]:
                module = made_in.get(link, module)
            elif link >= 0 and not in_backward and (module or link in made_in):
                made_in[link] = module
        around.append((end, operator, module, in_backward))
        if not launched:
            yield operator, module, end - start
