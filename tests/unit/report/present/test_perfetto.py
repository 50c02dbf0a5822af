import json
from collections import defaultdict

import pytest

from tests.support import pipelines
from tests.support.building import SIDE_THREAD, Builder
from tests.support.launching import in_process
from tests.support.recorded import EARLIEST as RUN
from tests.support.trace_events import check, tracks
from torch_otel.report.present import perfetto


def events(job):
    return check(list(perfetto.events(job.analysis(every_span=True))))


def test_each_rank_is_a_process_with_flows_between_members_and_the_late_rank_on_the_path(tmp_path):
    for _ in range(2):  # its own file may be overwritten
        assert in_process("report", "--perfetto", tmp_path / "trace.json", RUN).returncode == 0
    found = check(json.loads((tmp_path / "trace.json").read_text())["traceEvents"])
    assert [e["args"]["name"] for e in found if e["name"] == "process_name"] == [
        "rank 0 (vm)",
        "rank 1 (vm)",
    ]
    assert sum(e["cat"] == "step" for e in found if e["ph"] == "X") == 24
    assert [sum(e["ph"] == kind and e["name"] == "all_reduce" for e in found) for kind in "sf"] == [
        12,
        12,
    ]
    assert len({e["tid"] for e in found if e.get("cat") == "critical_path" and e["pid"] == 1}) == 1
    on_path = defaultdict(float)
    for each in (e for e in found if e.get("cat") == "critical_path"):
        on_path[each["pid"], each["name"]] += each["dur"]
    assert on_path[1, "critical: data"] > 0.8 * sum(on_path.values()) > 0


def test_a_file_that_is_no_trace_is_kept(tmp_path):
    (tmp_path / "run.json").write_text('{"resourceSpans": []}')
    result = in_process("report", "--perfetto", tmp_path / "run.json", RUN)
    assert (result.returncode, "would overwrite" in result.stderr) == (2, True)
    assert (tmp_path / "run.json").read_text() == '{"resourceSpans": []}'


def test_calls_that_overlap_and_side_threads_get_tracks_of_their_own():
    job = Builder(1).call(0, 1, seconds=0.01)
    job.now[0] += 0.005
    job.call(0, 2, seconds=0.01).call(0, 1, group="1", more=SIDE_THREAD).step(0)
    assert sorted(tracks(events(job))[0]) == [
        "critical path",
        "group 0 of rank 0",
        "group 0 of rank 0 (2)",
        "heartbeat (thread 7)",
        "training thread",
    ]


def test_a_host_whose_clock_is_ahead_is_put_back():
    job = Builder(2)
    job.now[1] = 30.0
    starts = [e["ts"] for e in events(job.train(3)) if e["name"] == "step 2"]
    assert starts == pytest.approx([200_000, 200_000])


def test_a_pipelines_critical_path_is_as_long_as_its_step_and_crosses_every_stage():
    shape = 3, 1, 4, lambda rank: 0.02 if rank == 1 else 0.01
    path = [e for e in events(pipelines.job(*shape, steps=1)) if e.get("cat") == "critical_path"]
    assert sum(e["dur"] for e in path) / 1e6 == pytest.approx(
        pipelines.step_seconds(*shape), rel=0.01
    )
    assert [
        sum(e["name"] == "critical: forward" for e in path if e["pid"] == n) for n in range(3)
    ] == [1, 4, 1]
