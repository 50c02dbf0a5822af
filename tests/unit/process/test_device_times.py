import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_otel.model.records import Reached
from torch_otel.process.steps.device_times import DeviceTimes


def times(*marks, offset=0.0):
    device = DeviceTimes()
    device.add(Reached(marks, (), offset))
    return device


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1),
    st.lists(st.integers(0, 100), min_size=2),
)
def test_later_points_never_map_to_earlier_times(strides, points):
    hosts, devices = (itertools.accumulate(each) for each in zip(*strides, strict=True))
    device = times(*zip(map(float, hosts), devices, strict=True), offset=5)
    placed = [device.place(point) for point in sorted(points)]
    assert placed == sorted(placed)


@pytest.mark.parametrize(("reached_at", "seen"), [(1.0, 2.0), (3.0, 1.0), (9.0, 0.0)])
def test_a_pause_on_the_host_counts_only_once_the_device_has_run_dry(reached_at, seen):
    device = times((1.0, reached_at), (5.0, max(reached_at, 5.0)))
    assert device.place(4.0) - device.place(2.0) == seen


def test_only_a_stretch_that_ends_with_the_device_caught_up_is_idle():
    device = times((1.0, 1.0), (2.0, 6.0), (3.0, 7.0), (10.0, 10.0), (11.0, 15.0))
    assert device.starved(0, 11) == [(7.0, 10.0)]


def test_a_device_that_a_full_launch_queue_keeps_just_behind_the_host_is_not_idle():
    assert times((1.0, 1.05), (3.0, 3.05)).starved(0, 3) == []
