"""Digests of what the model is given in a few steps, by which ranks with the same batches are found.

A digest is keyed with a secret that stays in the ranks, so nobody can test a guess against it.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import hashlib
import sys
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.checks import values
from opentelemetry.instrumentation.pytorch.checks.values import Region

from torch_otel.probe import Probe, stored

_FIRST_STEPS, _THEN_EVERY, _LATEST_KEPT = 8, 101, 4
_MOST_PASSES, _MOST_PARTS = 8, 64
_SLICES, _SLICE_BYTES = 4, 4096
_NO_DATA = (NoneType, int, float, enum.Enum, type, torch.dtype, torch.device, torch.nn.Module)
"""A lone number is a setting or a counter, and is the same on every rank."""
_CODE = (FunctionType, BuiltinFunctionType, MethodType, functools.partial)


class _Unreadable(Exception):
    """The part that we can't read may be the one that differs."""


class Inputs:
    """A job may yet divide a batch among its ranks. So its loss gets a digest too, and so do any
    random numbers that the model draws, as for dropout, since those would change the loss as well.
    Activations have their own, since they change with the weights, even when the batch doesn't.
    """

    def __init__(self, probe: Probe, reader: values.Values) -> None:
        self.has_wrapper = False
        self.is_due = True
        """Whether this step or the next has anything to read."""
        self._probe, self._reader = probe, reader
        self._step = self._passes = 0
        self._hash: Any = None
        """Of `_step`, while all that it was given could be read."""
        self._loss: Any = None
        self._activations: Any = None
        self._draws = self._random_before = b""
        self._digests: list[tuple[int, str, str, str, str]] = []

    def given_to_model(self, step: int, arguments: object) -> None:
        self.has_wrapper = True
        self.add(step, arguments)

    def add(self, step: int, inputs: object) -> None:
        self._finish_before(step)
        if not _is_sampled(step):
            return
        if step != self._step and (own := self._probe.process.identity).secret:
            self._step, self._passes = step, 0
            self._hash = hashlib.blake2b(key=own.secret.encode(), digest_size=4)
            self._loss, self._activations, self._draws = self._hash.copy(), self._hash.copy(), b""
            self._random_before = self._random_state()
        self._passes += 1
        if self._hash and self._passes <= _MOST_PASSES:
            try:
                data, activations = _pieces(inputs)
            except _Unreadable:
                self._hash = None
                return
            if data or not activations:
                self._read(data, self._hash)
            if activations:
                self._read(activations, self._activations)

    def before_backward(self, step: int, loss: Any) -> None:
        self.is_due = step <= _FIRST_STEPS or (step + 1) % _THEN_EVERY <= 1
        if self._hash:
            self._finish_before(step)
        if self._hash and self._passes <= _MOST_PASSES:
            loss = values.plain(loss)
            region = None if loss is None else values.region_of(loss)
            self._read(_slices(region) if region else [], self._loss)
            if self.has_wrapper and self._random_before:
                now = self._random_state()
                self._draws, self._random_before = now * (now != self._random_before), b""

    def _random_state(self) -> bytes:
        index = self._probe.process.device_index
        if index is None or not torch.cuda.is_initialized():
            state = torch.default_generator.get_state()
            return ctypes.string_at(state.data_ptr(), state.numel())
        if self._probe.graphs.open or torch.cuda.is_current_stream_capturing():
            return b""
        generator = torch.cuda.default_generators[index]
        return b"%d %d" % (generator.initial_seed(), generator.get_offset())

    def _read(self, pieces: list[bytes | Region], into: Any) -> None:
        if not (pieces and self._reader.read(pieces, into.update)):
            self._hash = None

    def _finish_before(self, step: int) -> None:
        if self._hash and step != self._step:
            secret = self._probe.process.identity.secret.encode()
            draws = hashlib.blake2b(self._draws, key=secret, digest_size=4).hexdigest()
            given = self._step, self._hash, self._loss, draws * bool(self._draws), self._activations
            self._reader.read([], functools.partial(self._tell, *given))
            self._hash = None

    def _tell(
        self, step: int, inputs: Any, loss: Any, draws: str, activations: Any, _: bytes
    ) -> None:
        self._digests.append(
            (step, inputs.hexdigest(), loss.hexdigest(), draws, activations.hexdigest())
        )
        del self._digests[_FIRST_STEPS:-_LATEST_KEPT]
        self._probe.process.observe("inputs", [{"digests": list(self._digests)}])


def _is_sampled(step: int) -> bool:
    return step > 0 and (step <= _FIRST_STEPS or step % _THEN_EVERY == 0)


def _pieces(inputs: object) -> tuple[list[bytes | Region], list[bytes | Region]]:
    """Of the data, and of the activations."""
    data: list[bytes | Region] = []
    activations: list[bytes | Region] = []
    pending: list[Any] = [inputs]
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    for part in pending:
        if stored.is_a(part, torch.Tensor):
            if (tensor := values.plain(part)) is None:
                raise _Unreadable
            if tensor.numel() > 1 and (region := values.region_of(tensor)):
                (activations if part.requires_grad else data).extend(_slices(region))
        elif type(part) is array:
            data += _of_array(part)
        elif type(part) is str or type(part) is bytes:
            data.append(ascii(part[:_SLICE_BYTES] + part[-_SLICE_BYTES:]).encode())  # type: ignore[operator]
        elif type(part) is list and part and set(map(type, part)) <= {int, float, str}:
            data.append(ascii(part[:_SLICE_BYTES]).encode())
        elif not stored.is_a(part, *_NO_DATA, *_CODE):
            pending += (inner := list(islice(stored.parts(part), _MOST_PARTS + 1)))
            if len(pending) > _MOST_PARTS or not (inner or stored.is_a(part, list, tuple, dict)):
                raise _Unreadable
    return data, activations


def _of_array(array: Any) -> list[bytes | Region]:
    if array.dtype.hasobject or not array.flags.forc:
        raise _Unreadable
    return _slices(Region(array.ctypes.data, array.nbytes))


def _slices(whole: Region) -> list[bytes | Region]:
    if whole.size <= _SLICES * _SLICE_BYTES:
        return [whole]
    stride = (whole.size - _SLICE_BYTES) // (_SLICES - 1)
    return [Region(whole.address + n * stride, _SLICE_BYTES, whole.device) for n in range(_SLICES)]
