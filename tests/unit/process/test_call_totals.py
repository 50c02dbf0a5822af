import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_otel.model import names
from torch_otel.process.metrics.call_totals import MOST_WRITTEN, CallTotals, Sketch, Tally


def written(totals):
    return [json.loads(text) for text in totals.attributes()[names.RUN_CALLS]]


@given(st.lists(st.floats(1e-6, 1e4), min_size=1), st.sampled_from([50, 95, 99]))
def test_percentiles_are_within_2_percent(durations, percent):
    sketch = Sketch()
    sketch.add(durations)
    exact = sorted(durations)[math.ceil(len(durations) * percent / 100) - 1]
    assert sketch.percentile(percent) == pytest.approx(exact, rel=0.02)


def test_every_call_counts_whether_or_not_it_was_timed():
    totals = CallTotals()
    for number in range(5000):
        durations = [0.0 if number == 1 else 0.002] * (number % 2)
        totals.add("all_gather", "1", "other", Tally(1, int(number == 7), 10, durations))
    (total,) = written(totals)
    assert [total[key] for key in ("calls", "timed", "errors", "size")] == [5000, 2500, 1, 50000]
    assert total["seconds"] == pytest.approx(2499 * 0.002)


def test_the_busiest_are_written():
    totals = CallTotals()
    for name in [*range(100), 99]:
        totals.add("all_gather", str(name), "other", Tally(calls=1))
    assert len(written(totals)) == MOST_WRITTEN
    assert (written(totals)[0]["group"], written(totals)[0]["p50"]) == ("99", None)
