from types import SimpleNamespace

import pytest

from torch_otel.model.records import Group, Request, Thread
from torch_otel.model.sites import CallSite
from torch_otel.process.steps.outlining import outline
from torch_otel.process.work import Collective


@pytest.mark.parametrize(("operation", "start"), [("reduce_scatter", 5), ("all_gather", 1)])
def test_a_reduction_on_a_side_stream_begins_when_that_stream_gets_to_it(operation, start):
    thread, request = Thread(1, "main"), Request(operation, 4, on_device=True)
    call = Collective.of(CallSite(thread, request, Group("0", "0", [0, 1], "nccl")), 101.0, 1)
    call.device_seconds = call.device_span = 105.0, 106.0
    step = SimpleNamespace(work=[call], thread=thread, shed=0)
    figures = SimpleNamespace(unmeasured=None, on_device=True, start=100.0, end=110.0)
    assert outline(step, figures, place=lambda time: time).calls[0][2:] == (start, 6)
