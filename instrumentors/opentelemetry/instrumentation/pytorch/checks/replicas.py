"""Finds weights in DDP that get gradients and are updated, while its reducer never runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch import modules

from torch_otel.model.records import Place
from torch_otel.probe import Probe, guarded, stored

_FIRST_STEPS, _THEN_EVERY = 16, 101
_TOLD_UNTIL, _MOST_LAPSES = 8, 256


@dataclass
class _Wrapper:
    model: weakref.ref[Any]
    made_at: Place | None
    called_in: int = -2
    reduced_in: int = -2
    """Both are steps."""
    gradients: dict[int, object] = field(default_factory=dict)
    """By a parameter's address, the state of its gradient as this step's first pass began."""
    examined_in: int = -1
    lapses: int = 0
    """How often it was examined for having just stopped reducing. A GAN's keep doing that."""
    backward_at: Place | None = None
    found: dict[str, Any] = field(default_factory=dict)


class Replicas:
    """Only a wrapper that hasn't reduced lately is looked into, so a healthy job pays next to nothing."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._wrappers: dict[int, _Wrapper] = {}
        """By the address of a model, for as long as it lives."""
        self.examined_in = -1
        """The step whose updates are of interest, if any is."""
        self._found: list[dict[str, Any]] = []
        """It outlasts the wrappers."""

    @guarded
    def wrapped(self, model: Any, made_at: Place | None) -> None:
        # With these two, gradients are reduced by other means than the reducer.
        others = ("_use_python_reducer", "_delay_all_reduce_all_params")
        if model.process_group.size() > 1 and not any(stored.field(model, n) for n in others):
            self._wrappers[id(model)] = _Wrapper(weakref.ref(model), made_at)
            weakref.finalize(model, self._wrappers.pop, id(model), None).atexit = False

    def called(self, model: Any) -> None:
        if wrapper := self._wrappers.get(id(model)):
            wrapper.called_in = self._probe.loop.step_number or 0

    def will_reduce(self, reducer: object) -> None:
        for wrapper in tuple(self._wrappers.values()):
            if stored.field(wrapper.model(), "reducer") is reducer:
                wrapper.reduced_in = self._probe.loop.step_number or 0
                if wrapper.found:  # as in local SGD
                    wrapper.found.clear()
                    self._tell()

    def before_backward(self, step: int) -> None:
        for wrapper in tuple(self._wrappers.values()):
            if wrapper.reduced_in >= step - 1:
                continue
            is_due = step < _FIRST_STEPS or step % _THEN_EVERY == 0
            is_due = is_due or 0 < wrapper.found.get("updates", 0) < _TOLD_UNTIL
            if not is_due and 1 < step - wrapper.reduced_in < 4 and wrapper.lapses < _MOST_LAPSES:
                is_due, wrapper.lapses = True, wrapper.lapses + 1
            if is_due and wrapper.examined_in != step:
                wrapper.gradients = {id(p): _state_of(p) for p in _replicated(wrapper.model())}
                wrapper.examined_in = self.examined_in = step
                wrapper.backward_at = self._probe.users_place()

    @guarded
    def updated(self, addresses: Callable[[], frozenset[int]]) -> None:
        """An optimizer has updated the parameters at these addresses."""
        if (step := self._probe.loop.step_number) != self.examined_in:
            self.examined_in = self.examined_in if step is None else -1
            return
        with torch._C.DisableTorchFunction():
            self._examine(step, set(addresses()))

    def _examine(self, step: int, unreduced: set[int]) -> None:
        alive = [(each.model(), each) for each in tuple(self._wrappers.values())]
        for model, wrapper in alive:
            if wrapper.reduced_in >= step - 1:  # weights may be in two wrappers
                unreduced.difference_update(map(id, _replicated(model)))
        for model, wrapper in alive:
            changed = [
                each
                for each in (_replicated(model) if wrapper.examined_in == step else ())
                if id(each) in unreduced
                and _state_of(each) not in (None, wrapper.gradients.get(id(each)))
            ]
            if changed:
                self._note(model, wrapper, step, changed)

    def _note(self, model: Any, wrapper: _Wrapper, step: int, changed: list[Any]) -> None:
        if not wrapper.found:
            self._found = [*filter(None, self._found[-_TOLD_UNTIL:]), wrapper.found]
        wrapper.examined_in = -1
        wrapper.found |= {
            "step": wrapper.found.get("step", step),
            "updates": wrapper.found.get("updates", 0) + 1,
            "module": type(stored.field(model, "_modules")["module"]).__name__,
            "tensors": len(changed),
            "size": sum(each.numel() * each.element_size() for each in changed),
            "is_called": wrapper.called_in >= step - 1,
            "place": wrapper.backward_at,
            "wrapped_at": wrapper.made_at,
        }
        if wrapper.found["updates"] <= _TOLD_UNTIL:
            self._tell()

    def _tell(self) -> None:
        self._probe.process.observe("replicas", filter(None, self._found))


def _replicated(model: Any) -> list[Any]:
    """Without those that DDP was told are each rank's own. Private: torch 2.8 to 2.16."""
    return [p for p in stored.field(model, "_module_parameters", ()) if not modules.is_lazy(p)]


def _state_of(parameter: Any) -> object:
    gradient = parameter.grad if parameter.is_leaf else None
    return None if gradient is None else (id(gradient), gradient._version)
