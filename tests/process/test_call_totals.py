import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_otel.model import names
from torch_otel.model.records import Group, Issued, Request, Thread
from torch_otel.process.call_totals import MOST_WRITTEN, CallTotals, Sketch
from torch_otel.process.work import Collective


def call_on(name):
    group = Group(name, "dp", range(2), "gloo")
    return Collective(Issued(Request("all_gather", 10), group, 1, 0.0, Thread(1, "main")))


def written(totals):
    return [json.loads(text) for text in totals.attributes()[names.RUN_CALLS]]


@given(st.lists(st.floats(1e-6, 1e4), min_size=1), st.sampled_from([50, 95, 99]))
def test_percentiles_are_within_2_percent(durations, percent):
    sketch = Sketch()
    sketch.add(durations)
    exact = sorted(durations)[math.ceil(len(durations) * percent / 100) - 1]
    assert sketch.percentile(percent) == pytest.approx(exact, rel=0.02)


def test_every_call_counts_whether_or_not_it_was_timed():
    totals, call = CallTotals(), call_on("1")
    for number in range(5000):
        totals.add_call(call)
        if number % 2:
            totals.add_duration(call, 0.0 if number == 1 else 0.002)
    totals.add_error(call)
    (total,) = written(totals)
    assert [total[key] for key in ("calls", "timed", "errors", "size")] == [5000, 2500, 1, 50000]
    assert total["seconds"] == pytest.approx(2499 * 0.002)


def test_the_busiest_are_written():
    totals = CallTotals()
    for name in [*range(100), 99]:
        totals.add_call(call_on(str(name)))
    assert len(written(totals)) == MOST_WRITTEN
    assert (written(totals)[0]["group"], written(totals)[0]["p50"]) == ("99", None)
