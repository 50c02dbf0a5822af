import contextlib
import json

import pytest
import torch


@pytest.mark.parametrize("turned_on_by", ["the job", "the compiler"])
def test_anomaly_detection_counts_only_if_the_job_turns_it_on(record, turned_on_by):
    recording, weight = record(), torch.nn.Parameter(torch.ones(1))
    optimizer, loss = torch.optim.SGD([weight]), lambda x: (x * weight).sum()
    if turned_on_by == "the compiler":
        loss = torch.compile(loss, backend="aot_eager", dynamic=False)
    for size in range(2, 5):
        is_the_jobs = turned_on_by == "the job"
        with torch.autograd.set_detect_anomaly(True) if is_the_jobs else contextlib.nullcontext():
            loss(torch.ones(size)).backward()
        optimizer.step()
    told = recording.finish().one("rank.exit").attributes.get("pytorch.run.observed.switches", ())
    assert [json.loads(each)["name"] for each in told] == ["detect_anomaly"] * is_the_jobs
