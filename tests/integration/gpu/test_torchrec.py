"""TorchRec's pipelines, with their real copy and distribution streams."""

import importlib.util

import pytest

from tests.support import gpu
from tests.support.launching import JOBS

MUST_RUN = {
    "EvalPipelineFusedSparseDist",
    "EvalPipelineSparseDist",
    "PrefetchTrainPipelineSparseDist",
    "StagedTrainPipeline",
    "TrainPipelineBase",
    "TrainPipelineFusedSparseDist",
    "TrainPipelinePT2",
    "TrainPipelineSemiSync",
    "TrainPipelineSparseDist",
}


@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="torchrec is not installed")
def test_every_pipeline_that_runs_has_its_steps_on_the_device_and_waits_no_more(job):
    outcomes = job.fork(JOBS / "torchrec_gpu_job.py", **gpu.for_ranks(1)).wait().results("pipeline")
    assert {name for name, *_ in outcomes} >= MUST_RUN
    for name, bare, instrumented in outcomes:
        telemetry = job.read(name)
        assert instrumented == bare, name
        assert telemetry.step_values("step.items.samples") == [32] * bare[0] != [], name
        assert set(telemetry.step_values("step.timing")) == {"device"}, name
