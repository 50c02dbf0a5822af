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
