"""Notices that a process has gone on to train another model, as a sweep does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable

from torch_otel.model.records import Record, SegmentBegan

Model = frozenset[int]
"""The addresses of an optimizer's parameters."""


class Segments:
    """A GAN's second model takes turns with the first. A sweep's comes round again, and the first doesn't.

    Any thread may make or drop an optimizer, and only the driving thread calls `stepped`.
    """

    def __init__(self, add: Callable[[Record], None]) -> None:
        self.models: dict[Hashable, Model] = {}
        """By optimizer, for those that exist."""
        self._add = add
        self._current: set[Model] = set()
        self._newcomers: set[Model] = set()
        self._since = 0

    def stepped(self, number: int, optimizers: Collection[Hashable]) -> None:
        models = {model for key in optimizers if (model := self.models.get(key))}
        if not models or (models <= self._current and not self._newcomers):
            return
        # A model whose layers are frozen or thawed is still the same one.
        if not self._current or any(a <= b or b <= a for a in models for b in self._current):
            self._current = {
                *self._newcomers,
                *models,
                *self._current.intersection(self.models.copy().values()),
            }
            self._newcomers = set()
        elif models & self._newcomers:
            self._add(SegmentBegan(self._since))
            self._current, self._newcomers = self._newcomers | models, set()
        else:
            self._since = self._since if self._newcomers else number
            self._newcomers = {*models, *self._newcomers.intersection(self.models.copy().values())}
