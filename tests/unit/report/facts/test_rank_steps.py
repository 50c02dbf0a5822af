import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torch_otel.export.roll_ups import RollUps
from torch_otel.model import step_table
from torch_otel.report import arrays
from torch_otel.report.collected.rank_steps import STEPS, RankSteps, Rows

DATA = step_table.COLUMNS.index("data")


def block(steps):
    return step_table.decode(step_table.encode({"step": steps, "data": [n % 97 for n in steps]}))


@given(st.integers(0, 2**32), st.integers(1, 600), st.booleans())
def test_whatever_comes_twice_late_or_only_rolled_up_each_step_counts_once(seed, count, lossy):
    chance, rolled, held = random.Random(seed), RollUps(), RankSteps()
    blocks = [block(list(range(at, min(at + 7, count)))) for at in range(0, count, 7)]
    for each in blocks:
        rolled.add(each)
    arriving = [each for each in blocks * 2 if not lossy or chance.random() < 0.4]
    arriving.append(step_table.decode(rolled.encoded(700)))
    chance.shuffle(arriving)
    while arriving:
        held.add(arriving[:5], 16, range(10**9))
        del arriving[:5]
    rows = Rows.joined(held.roll_ups(), held.singles)
    assert (held.count, held.covered.min(), len(held.singles.first) <= 16) == (count, 0, True)
    assert rows.sums[:, STEPS].sum() == count
    assert rows.sums[:, DATA].sum() == sum(n % 97 for n in range(count))
    assert rows.peaks[:, DATA].max() == min(count - 1, 96)
    assert len(rows.first) <= 16 + 32 + 32


def test_roll_ups_begin_on_a_multiple_of_their_length_and_fit_their_room():
    rolled = RollUps()
    for at in range(3, 100_000, 50):
        rolled.add(block(list(range(at, at + 50))))
    found = step_table.decode(text := rolled.encoded(5000))
    length = found.step[-1] - found.step[-2]
    assert (len(text) < 5000, length.bit_count(), found.step[0]) == (True, 1, 3)
    early = [2**power for power in range(2, length.bit_length() - 1)]
    assert found.step[1:] == early + list(range(length, 100_003, length))


@given(st.lists(st.sampled_from([0.0, 1.0, 2.5, 7.0, np.nan]), min_size=1, max_size=7))
def test_the_median_of_the_others_is_as_if_each_were_left_out(values):
    others = [[v for n, v in enumerate(values) if n != at and v == v] for at in range(len(values))]
    known = [at for at, value in enumerate(values) if value == value]
    expected = [np.median(others[at]) if others[at] else np.nan for at in known]
    np.testing.assert_equal(arrays.median_of_others(np.array([values]))[0, known], expected)
