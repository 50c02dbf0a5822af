"""The simulator's CUDA runtime and NCCL, as torch sees them."""

import pytest

from tests.support import gpu
from tests.support.launching import Job


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("simulator"))
    return job.ranks("simulator_scenarios.py", launcher=False, **gpu.simulated()).wait().results


def test_a_stream_runs_apart_from_the_host(seen):
    first, _ = seen("streams")
    assert (first["done_at_once"], first["done"]) == (False, True)
    assert first["ms"] == pytest.approx(100)


def test_a_launch_blocks_once_about_a_thousand_kernels_are_pending(seen):
    assert seen("full_queue")[0] == [True, False]


def test_an_instant_hosts_own_time_never_shows(seen):
    assert seen("instant_host") == pytest.approx([20, 20])


def test_each_call_on_an_event_is_counted_once(seen):
    assert seen("counters")[0] == [
        {"events_created": 1, "events_recorded": 1},
        {"events_recorded": 1},
        {"event_queries": 1},
        {"host_waits": 1},
    ]


def test_the_clock_drifts_either_way(seen):
    assert seen("drift")[0] == pytest.approx([1e-4, -1e-4], rel=0.01)


def test_only_calls_beside_a_capture_count_against_it(seen):
    assert seen("capture")[0] == {
        "record inside": 0,
        "record outside": 1,
        "query": 1,
        "synchronize": 1,
        "elapsed time": 3,  # torch queries both events first
        "another thread": 1,
        "afterwards": 0,
    }


def test_a_collective_carries_data_and_holds_the_stream_but_not_the_host(seen):
    early, late = seen("collectives")
    assert early["gathered"] == late["gathered"] == ["from 0", "from 1"]
    assert early["done"] == [False, True]


def test_the_devices_times_do_not_depend_on_getting_a_core(seen):
    # In each of ten steps, one rank and then the other computes for 20 ms.
    assert seen("starved") == pytest.approx([400, 400], abs=1)
