"""Counting a batch runs none of its code."""

import collections
import collections.abc
import dataclasses

import pytest
import torch
from opentelemetry.instrumentation.pytorch.loop import batches

ROWS = torch.ones(5, 2)
ASKED = "__getitem__", "__len__", "__iter__", "__contains__", "__getattr__", "__getattribute__"
ASKED += "__bool__", "get", "keys", "values", "items", "size", "dim", "numel"


def refusing(batch):
    """The same object, but any question that is put to it ends the test."""

    def refuse(*arguments):
        pytest.fail("the batch's own code ran")

    methods = {name: refuse for name in ASKED if name != "__getitem__" or hasattr(batch, name)}
    batch.__class__ = type("Refusing", (type(batch),), {**methods, "__slots__": ()})
    return batch


class View(collections.abc.Mapping):
    __getitem__ = __iter__ = __len__ = None

    def __init__(self, rows):
        self.rows = rows


@dataclasses.dataclass(slots=True)
class Slotted:
    name: str
    rows: torch.Tensor


def subclass(kind, *arguments):
    return type("Own", (kind,), {})(*arguments)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: subclass(dict, {"input_ids": ROWS}), (5, 10)),
        (lambda: subclass(collections.UserDict, {"input_ids": ROWS}), (5, 10)),
        (lambda: subclass(list, [{"input_ids": ROWS}]), (5, 10)),
        (lambda: subclass(tuple, [None, ROWS]), (5, 0)),
        (lambda: Slotted("a", ROWS), (5, 0)),
        (lambda: ROWS.as_subclass(type("Own", (torch.Tensor,), {})), (5, 0)),
        (lambda: View(ROWS), (5, 0)),
        (lambda: View(torch.ones(1000, 2)), (0, 0)),  # it holds the dataset, and no batch
        (lambda: View("shard-7.npz"), (0, 0)),
    ],
)
def test_what_is_stored_is_counted_and_nothing_is_asked(make, expected):
    with torch._C.DisableTorchFunction():  # as in every hook
        assert batches.contents(refusing(make()), 5)[:2] == expected
