"""Arithmetic on arrays in which NaN stands for a value that we don't have. None of it warns."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


def ratio(top: Array, bottom: Array) -> Array:
    """NaN where `bottom` is 0."""
    return np.asarray(top / np.where(bottom > 0, bottom, np.nan))


def mean(values: Array, weights: Array) -> Array:
    """Down each column. `weights` has one for each row."""
    return ratio(weights @ np.nan_to_num(values), weights @ ~np.isnan(values))


def most(values: Array) -> Array:
    """Along each row, as are the next four."""
    return np.asarray(np.fmax.reduce(values, axis=-1, initial=np.nan))


def least(values: Array) -> Array:
    return -most(-values)


def known(values: Array) -> Array:
    return np.asarray((~np.isnan(values)).sum(axis=-1))


def median(values: Array) -> Array:
    ordered, count = np.sort(values), known(values)[..., None]
    if not values.size:
        return most(values)
    low, high = (np.take_along_axis(ordered, at, -1) for at in ((count - 1) // 2, count // 2))
    return np.asarray((low + high)[..., 0] / 2)


def median_of_others(values: Array) -> Array:
    """For each value, the median of the rest of its row."""
    ordered, others = np.sort(values), known(values)[..., None] - 1
    found = np.zeros_like(values)
    for middle in ((others - 1) // 2, others // 2):
        at, above = (np.take_along_axis(ordered, (middle + n).clip(0, others), -1) for n in (0, 1))
        found += np.where(values <= at, above, at) / 2
    return np.where(others > 0, found, np.nan)


def runs(first: Array, last: Array, apart: int = 1) -> Array:
    """Joins ranges that overlap, or that begin within `apart` of another's end. One pair a row."""
    order = np.argsort(first, kind="stable")
    first, reach = first[order], np.maximum.accumulate(last[order])
    breaks = np.flatnonzero(first[1:] > reach[:-1] + apart)
    return np.stack([np.r_[first[:1], first[breaks + 1]], np.r_[reach[breaks], reach[-1:]]], 1)


def between(ranges: Array, first: int, last: int) -> Array:
    """The ranges from `first` to `last` that these leave out."""
    ranges = runs(*ranges.T)
    starts, ends = np.r_[first, ranges[:, 1] + 1], np.r_[ranges[:, 0] - 1, last]
    gaps = np.stack([starts.clip(first), ends.clip(max=last)], 1)
    return np.asarray(gaps[gaps[:, 0] <= gaps[:, 1]])


def length(ranges: Array) -> int:
    return int((ranges[:, 1] - ranges[:, 0] + 1).sum())


def percentiles(values: npt.ArrayLike) -> dict[str, float | None]:
    """By nearest rank, so that each is a value that was measured."""
    ordered = np.sort(values)[: known(np.asarray(values))]
    return {
        f"p{p}": float(ordered[-(-len(ordered) * p // 100) - 1]) if len(ordered) else None
        for p in (50, 95, 99)
    }
