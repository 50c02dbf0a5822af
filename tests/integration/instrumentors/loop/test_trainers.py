import importlib.util

import pytest

from tests.support.launching import Job


@pytest.mark.parametrize(
    ("trainer", "package"), [("hugging_face", "transformers"), ("lightning", "lightning")]
)
def test_a_real_trainer_gives_its_own_step_count_and_loss(job, tmp_path, trainer, package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    bare = Job(tmp_path / "bare").ranks("trainer_job.py", trainer, launcher=False).wait()
    job.launch("trainer_job.py", trainer, run_id="first").wait()
    assert job.results("runs") == bare.results("runs")
    assert [steps for _, steps in job.results("runs")[0]] == [4, 6]
    first, resumed = job.read("first"), job.read("resumed")
    for rank in (0, 1):
        assert first.step_values("step.global", rank) == [0, 1, 2, 3]
        assert resumed.step_values("step.number", rank) == [0, 1]
        assert resumed.step_values("step.global", rank) == [4, 5]
        assert job.telemetry.step_values("step.items.samples", rank) == [4] * 6
    job.telemetry.assert_whole()
