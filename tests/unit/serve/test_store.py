"""The server below its ports, on a clock that is moved by hand."""

import json
import os
import time
from types import SimpleNamespace

import pytest

from tests.support.launching import report
from tests.support.recorded import FIXTURES
from tests.support.serving import JSON, Pair, encoded, whole_run, widened
from torch_otel.export import series
from torch_otel.live import signals
from torch_otel.model.identity import Identity
from torch_otel.serve import requests, served, store
from torch_otel.serve.store import Limits, Store

FAILED = FIXTURES / "format-1" / "restart"


class Bench:
    def __init__(self, folder, monkeypatch):
        self.folder, self.passed, self.told = folder, 1000.0, []
        clock = SimpleNamespace(
            monotonic=lambda: self.passed, time=lambda: time.time() + self.passed - 1000
        )
        for module in (store, served):
            monkeypatch.setattr(module, "time", clock)
        self.start()

    def start(self, **limits):
        self.store = Store(self.folder, Limits(**limits), SimpleNamespace(tell=self.told.append))

    def send(self, spans, then=5):
        body = spans if isinstance(spans, bytes) else encoded(spans, JSON)
        result = self.store.add(requests.batches(body, is_json=True), is_relayed=True)
        self.wait(then)
        return result

    def train(self, job, seconds, late=lambda step: 0.0, **options):
        for _ in range(0, seconds, 5):
            self.send(job.train(40, late, **options))

    def wait(self, seconds):
        for _ in range(min(seconds, 5)):
            self.passed += seconds / min(seconds, 5)
            self.store.tick()

    @property
    def changes(self):
        return [(c.finding["id"], c.state, *c.finding["hosts"]) for c in self.told]

    @property
    def states(self):
        return {run["run_id"]: run["state"] for run in self.store.fleet()["runs"]}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("work", "finding"),
    [
        ({}, None),
        ({"late": lambda step: 0.1}, ("straggler-data-1", "node1")),
        ({"late": lambda step: 0.5 * (step % 5 == 0)}, ("straggler-data-1", "node1")),
        ({"everyone": 0.2}, ("input",)),
    ],
    ids=["healthy", "straggler", "bursty", "input"],
)
def test_a_finding_opens_once_while_the_job_runs_and_closes_at_its_end(bench, work, finding):
    bench.train(job := Pair("run"), 30, **work)
    expected = [(finding[0], state, *finding[1:]) for state in ("open", "closed") if finding]
    assert (bench.changes, bench.states) == (expected[:1], {"run": "running"})
    bench.send(job.end())
    assert (bench.changes, bench.states) == (expected, {"run": "ended"})


def test_a_rank_that_recovers_and_relapses_has_two_episodes_with_a_restart_in_each(bench):
    job = Pair("run")
    for late in (0.1, 0.1, 0, 0.1, 0.1):
        bench.train(job, 25, lambda step, late=late: late)
        bench.start()
    assert [(c.state, c.episode) for c in bench.told] == [("open", 1), ("closed", 1), ("open", 2)]


def test_a_hang_opens_within_seconds_and_closes_when_the_job_goes_on(bench):
    bench.train(job := Pair("run"), 10)
    bench.send(job.hang(), then=4)
    bench.wait(5)
    assert (bench.changes, bench.states) == ([("hang-80", "open", "node1")], {"run": "hung"})
    bench.wait(4000)
    bench.wait(10)
    assert bench.changes[1:] == [("hang-80", "closed", "node1")]


def test_a_hang_blames_nobody_while_ranks_stalls_are_still_coming_in(bench):
    def arrive(spans, ranks):
        bench.store.add(requests.batches(widened(spans, 8, ranks), is_json=False), is_relayed=True)
        bench.wait(3)

    arrive((job := Pair("run", 8)).train(30), range(8))
    stalls = job.hang()
    for ranks in ([0, 1], [2, 3], [4, 5], [6, 7]):
        arrive(stalls, ranks)
    bench.wait(10)
    assert bench.changes == [("hang-30", "open", "node7")]


@pytest.mark.parametrize("run_tells", [True, False])
def test_what_run_has_exported_is_not_exported_again(bench, monkeypatch, run_tells):
    monkeypatch.setattr(Identity, "launch", lambda identity: {"torch_otel.under_run": True})
    exported = []
    bench.store.publisher.tell = lambda change, on_sent: exported.append(change)
    bench.send(whole_run("run", late=0.1), then=2)
    assert ([c.state for c in bench.told], exported) == (["open", "closed"], [])
    bench.send([signals.span(change, 10**9) for change in bench.told * run_tells], then=100)
    assert exported == bench.told * (not run_tells)


def test_a_job_that_falls_silent_leaves_no_finding_open(bench):
    bench.train(Pair("run"), 30, lambda step: 0.1)
    bench.wait(400)
    assert ([c.state for c in bench.told], bench.states) == (["open", "closed"], {"run": "silent"})


def test_roll_ups_go_on_through_a_restart_and_the_files_stay_within_their_limit(bench):
    job = Pair("run", trace_every=0)
    for part in range(6):
        bench.start(rank_megabytes=0.2)
        bench.send(spans := job.train(500, lambda step, part=part: 0.05 * (part == 1)), then=0)
        bench.send(spans, then=0)
    bench.send(job.end())
    found = report(bench.folder)
    assert sum(path.stat().st_size for path in bench.folder.glob("run/rank0.*")) < 200_000
    assert found["coverage"]["steps"] + found["coverage"]["summarized"] == 3000
    assert found["coverage"]["summarized"] > 1000
    assert found["findings"][0]["spells"] == [pytest.approx([500, 999], abs=64)]


def test_a_line_that_a_kill_tore_is_dropped_and_the_file_goes_on(bench):
    bench.train(job := Pair("run"), 10)
    for path in bench.folder.glob("run/*.0000.*"):
        path.write_bytes(path.read_bytes() + b'{"format":2,"st')
    bench.start()
    bench.send(job.train(20) + job.end())
    found = report(bench.folder)
    assert (found["coverage"]["steps"], found["notes"]) == (100, [])


def test_what_a_full_disk_refused_counts_once_when_it_is_sent_again(bench, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    spans = whole_run("run")
    with monkeypatch.context() as patched:
        patched.setattr(series.Series, "take_from", full)
        with pytest.raises(OSError, match="No space"):
            bench.send(spans)
    bench.send(spans)
    assert report(bench.folder)["coverage"] == {"steps": 60, "summarized": 0, "missing": []}


@pytest.mark.parametrize("limit", [{"max_runs": 1}, {"max_ranks": 2}])
def test_a_run_past_a_limit_is_refused_until_another_ends(bench, limit):
    bench.start(**limit)
    bench.store.publisher.tell = lambda change, on_sent: None  # as if the backend refused it
    bench.train(first := Pair("first"), 5, lambda step: 0.1)
    rejected, why = bench.send(spans := whole_run("second"))
    assert (rejected, next(iter(limit)).replace("_", "-") in why) == (len(spans), True)
    bench.send(first.end())
    assert bench.send(spans) == (0, "")
    assert bench.states == {"first": "ended", "second": "ended"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pytorch.rank", {"stringValue": "first"}),
        ("pytorch.rank", {"intValue": "-1"}),
        ("pytorch.run.id", {"stringValue": "x" * 300}),
        ("pytorch.world_size", {"stringValue": "many"}),
        ("pytorch.steps.blocks", {"arrayValue": {"values": [{"stringValue": '{"format":9}'}]}}),
    ],
)
def test_a_bad_span_is_rejected_alone_and_the_folder_still_opens(bench, key, value):
    request = json.loads(encoded(whole_run("run"), JSON))
    spans = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
    bad = next(span for span in spans if span["name"] == "rank.exit")
    others = [pair for pair in bad["attributes"] if pair["key"] != key]
    spans.append({**bad, "spanId": "ab" * 8, "attributes": [*others, {"key": key, "value": value}]})
    assert [bench.send(json.dumps(request).encode())[0] for _ in range(2)] == [1, 1]
    assert report(bench.folder / "run")["steps"] == 60


@pytest.mark.parametrize("limit", [{"keep_days": 2}, {"disk_gigabytes": 1.5}])
def test_old_runs_expire_and_what_is_not_ours_stays(bench, limit):
    for name in ("old", "new"):
        bench.send(whole_run(name))
    (bench.folder / "mine").mkdir()
    now = time.time()
    for name, days in (("old", 3), ("new", 1), ("mine", 9)):
        with (bench.folder / name / "rank9.served.large").open("wb") as file:
            file.truncate(10**9)
        for path in (bench.folder / name).iterdir():
            os.utime(path, (now - days * 86_400,) * 2)
    (bench.folder / "old" / "checkpoint.pt").touch()
    bench.start(**limit)
    bench.wait(1)
    assert [path.name for path in (bench.folder / "old").iterdir()] == ["checkpoint.pt"]
    assert (bench.folder / "mine" / "rank9.served.large").exists()
    assert list(bench.states) == ["new"]


def test_a_restart_takes_its_earlier_attempts_place_at_the_limit(bench):
    bench.start(max_ranks=2)
    first, second = (Pair(attempt, name="run") for attempt in "ab")
    bench.send(first.train(30) + first.hang(), then=10)
    for rank in second.ranks:
        rank.spend(100)
    assert bench.send(second.train(30)) == (0, "")
    assert ([c.state for c in bench.told], bench.states) == (["open", "closed"], {"run": "running"})


def test_our_own_outage_or_refusal_is_not_the_jobs_silence(bench):
    bench.train(job := Pair("run"), 30, lambda step: 0.1)
    bench.passed += 1000
    bench.start(disk_gigabytes=1e-6)
    for _ in range(5):
        bench.wait(100)
        with pytest.raises(OSError, match="disk-gigabytes"):
            bench.send(job.train(25))
    assert ([c.state for c in bench.told], bench.states) == (["open"], {"run": "running"})


def test_a_failure_opens_once_though_its_spans_come_again(bench):
    lines = [line for path in FAILED.rglob("*.traces.*") for line in path.read_bytes().splitlines()]
    for _ in range(2):
        for line in lines:
            bench.send(line, then=0)
        for seconds in (10, 1000, 100):
            bench.wait(seconds)
    assert [(c.finding["kind"], c.state) for c in bench.told if c.finding["kind"] == "failure"] == [
        ("failure", "open"),
        ("failure", "closed"),
    ]


def test_a_run_whose_folder_cannot_be_made_stops_no_other(bench):
    (bench.folder / "notes").touch()
    rejected, why = bench.send((spans := whole_run("notes")) + whole_run("good"))
    assert (rejected, "notes" in why, bench.states) == (len(spans), True, {"good": "ended"})
