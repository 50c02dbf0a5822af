import random

import pytest

from torch_otel.capture.device.alignment import ClockAlignment


@pytest.mark.parametrize("drift", [-1e-4, 0, 1e-4])
@pytest.mark.parametrize(("ahead", "error"), [(0, 0.001), (10, 0.1)], ids=["in step", "ahead"])
def test_the_placement_holds_over_hours_of_drift(drift, ahead, error):
    """Steps take 0.5 s, for three hours. Uncorrected, the clocks would end a second apart."""
    alignment, noise, errors = ClockAlignment(), random.Random(0), []
    for step in range(21_600):
        reached_at = step * 0.5
        recorded_at, device_time = reached_at - 0.5 * ahead - 1e-5, reached_at * (1 + drift) - 77
        if ahead:  # the host looks once a step, at no particular moment
            alignment.unreached(recorded_at, reached_at - noise.uniform(0, 0.5))
        alignment.reached([(recorded_at, device_time)])
        errors.append(abs(device_time + alignment.offset - reached_at))
    assert max(errors[100:]) < error


def test_the_lag_behind_a_full_launch_queue_is_never_taken_for_drift():
    """The device stays 50 ms behind for an hour. It gains 1 ms while the host fetches."""
    alignment = ClockAlignment()
    alignment.reached([(0.0, 0.0)])
    for step in range(1, 3600):
        alignment.reached(
            [(step + 0.001, step + 0.05), (step + 0.3, step + 0.35), (step + 1, step + 1.05)]
        )
    assert alignment.offset == 0
