"""Side threads and one rank's own optimizers, in real jobs."""

import pytest

from tests.support.launching import eventually, report, verdicts


def numbers_by_sequence(telemetry, rank):
    calls = telemetry.named("all_reduce", rank=rank, origin="ddp")
    return {call["sequence"]: call["step.number"] for call in calls}


@pytest.mark.parametrize("case", ["heartbeat", "save", "second_model", "probe", "warm_up"])
def test_it_makes_no_straggler_and_shifts_no_step(job, case):
    telemetry = job.ranks("background_job.py", case).wait().telemetry
    telemetry.assert_whole()
    summary = report(job.out)
    assert (summary["findings"], summary["steps"]) == ([], 20)
    assert [telemetry.count("pytorch.step.duration", rank=rank) for rank in (0, 1)] == [20, 20]
    assert numbers_by_sequence(telemetry, 0) == numbers_by_sequence(telemetry, 1) != {}


@pytest.mark.parametrize("cases", [["heartbeat", "save", "second_model"], ["skip"]], ids=str)
def test_it_hides_no_straggler(job, cases):
    summary = report(job.ranks("background_job.py", "slow", *cases).wait().out)
    (finding,) = summary["findings"]
    assert (finding["ranks"], summary["steps"]) == ([1], 20)
    assert finding["seconds_per_step"] == pytest.approx(0.04, rel=0.25)


def test_a_heartbeat_hides_no_hang(job):
    job.ranks("background_job.py", "hang", "heartbeat", stall_timeout=1.5)
    eventually(lambda: len({stall["rank"] for stall in job.read().named("stall", step=5)}) == 2)
    assert verdicts(job.out) == [("hang", [1], "not_arrived")]


def test_a_lone_process_never_waits_and_its_throughput_is_over_the_whole_run(job):
    code = """
import time, torch
class Slow:
    def __reduce__(self): time.sleep(0.3); return int, ()
model = torch.nn.Linear(4, 1)
optimizer, began = torch.optim.SGD(model.parameters(), 0.1), time.perf_counter()
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(200, 4), 2)):
    time.sleep(0.5 if step == 0 else 0.002)
    model(batch).sum().backward()
    optimizer.step()
    if step == 50:
        torch.save(Slow(), "model.pt")
print(200 / (time.perf_counter() - began))
"""
    summary = report(job.fork("-c", code, instrument=True).wait().out)
    phases = summary["ranks"][0]["phases"]
    assert (phases["waiting"], phases["checkpoint"] >= 0.3 / 99) == (0, True)
    truth = float(job.output.split()[-1])
    assert summary["throughput"]["samples"]["per_second"] == pytest.approx(truth, rel=0.1)
