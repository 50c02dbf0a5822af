import contextlib
import dataclasses
import inspect

import pytest
import torch
from torchrec.distributed import train_pipeline
from torchrec.distributed.train_pipeline import train_pipelines

from tests.jobs import torchrec_job
from tests.jobs.torchrec_job import BATCH, CPU, STEPS
from tests.support.launching import ROOT, Job, command, report

ON_CPU = [
    "TrainPipelineBase",
    "TrainPipelineSparseDist",
    "TrainPipelineSparseDistLite",
    "EvalPipelineSparseDist",
]
# The others tell a new epoch by the iterator's identity.
RESTARTS = {
    "TrainPipelineBase": "reset",
    "EvalPipelineSparseDist": "reset",
    "StagedTrainPipeline": "flush_end",
}


def every_pipeline():
    from torchrec.distributed.train_pipeline import experimental_pipelines

    found = {**vars(experimental_pipelines), **vars(train_pipelines)}.values()
    base = train_pipeline.TrainPipeline
    return [
        c for c in found if inspect.isclass(c) and issubclass(c, base) and not inspect.isabstract(c)
    ]


class Counted:
    def __init__(self, calls):
        self.batches, self.calls = torchrec_job.batches(0), calls

    def __iter__(self):
        return self

    def __next__(self):
        self.calls.append(None)
        return next(self.batches)


def three_epochs(make):
    model, optimizer, _ = torchrec_job.build()
    pipeline, losses, calls = make(model, optimizer), [], []
    for _ in range(3):
        data = Counted(calls)
        try:
            while (loss := pipeline.progress(data)) is not None:
                losses.append(getattr(loss, "labels", loss).sum().item())
        except StopIteration:
            pass
        if restart := RESTARTS.get(type(pipeline).__name__):
            getattr(pipeline, restart)()
    return losses, len(calls)


@pytest.mark.parametrize("kind", every_pipeline(), ids=lambda kind: kind.__name__)
def test_every_pipeline_that_runs_on_cpu_is_unchanged(record, lone_world, kind, monkeypatch):
    def make(model, optimizer):
        if kind is train_pipelines.StagedTrainPipeline:
            stream = torch.Stream(CPU)  # it has only device streams in mind, so these are faked
            monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
            monkeypatch.setattr(torchrec_job.Batch, "record_stream", lambda *args: None)
            return kind(
                [train_pipelines.PipelineStage("copy", lambda batch: batch, stream)], False, stream
            )
        options = {"site_fqn": "bottom"} if "site_fqn" in inspect.signature(kind).parameters else {}
        if "PT2" in kind.__name__:
            options["compile_configs"] = train_pipelines.TorchCompileConfig(
                False, backend="eager", compile_on_iter=99
            )
        return kind(model.train("Eval" not in kind.__name__), optimizer, CPU, **options)

    lone_world()
    if "CompAutograd" in kind.__name__:
        pytest.skip("it changes the compiler's settings for the whole process")
    try:
        bare = three_epochs(make)
    except Exception as error:
        assert kind.__name__ not in ON_CPU
        pytest.skip(f"it doesn't run on CPU: {kind.__name__}: {str(error)[:90]}")
    assert len(bare[0]) == 3 * STEPS
    recording = record()
    assert three_epochs(make) == bare
    telemetry = recording.finish()
    assert telemetry.one("torchrec.pipeline.init")["pipeline.class"] == kind.__name__
    assert telemetry.step_values("pipeline.class") == [kind.__name__] * len(bare[0])
    assert telemetry.step_values("step.items.samples") == [BATCH] * len(bare[0])
    assert [span.name for span in telemetry.spans if span.error] == []


def test_a_pipeline_defined_later_has_steps_with_their_data_wait(record):
    recording = record()

    @dataclasses.dataclass
    class Generated(train_pipeline.TrainPipeline):
        option: int

        def progress(self, dataloader_iter):
            return next(dataloader_iter)

    class Mine(Generated):
        def __init__(self, option, name="default"):
            super().__init__(option)

    def slow():
        for batch in torchrec_job.batches(0, 2):
            recording.spend(0.05)
            yield batch

    pipeline, data = Mine(3), slow()
    for _ in range(2):
        pipeline.progress(data)
    with pytest.raises(StopIteration):
        pipeline.progress(data)
    telemetry = recording.finish()
    made = telemetry.one("torchrec.pipeline.init")
    assert (made["pipeline.class"], made["pipeline.option"], made["pipeline.name"]) == (
        "Mine",
        3,
        "default",
    )
    assert telemetry.step_values("step.items.samples") == [BATCH] * 2
    assert all(telemetry.named("data", step=step)[0].seconds >= 0.05 for step in (0, 1))


def test_running_out_of_memory_records_the_pipeline_plan_and_memory(
    record, lone_world, monkeypatch
):
    def exhaust(*args, **kwargs):
        torch.empty(2**50)

    lone_world()
    recording = record()
    model, optimizer, _ = torchrec_job.build()
    pipeline = train_pipeline.TrainPipelineBase(model, optimizer, CPU)
    monkeypatch.setattr(model.module.top, "forward", exhaust)
    monkeypatch.setattr(torchrec_job.EmbeddingBagCollectionSharder, "shard", exhaust)
    for attempt in (lambda: pipeline.progress(torchrec_job.batches(0)), torchrec_job.build):
        with pytest.raises(RuntimeError, match="allocate"):
            attempt()
    telemetry = recording.finish()
    for span in (telemetry.steps()[0], telemetry.named("torchrec.model_parallel.init")[1]):
        assert (span["pipeline.class"], span["error.type"]) == ("TrainPipelineBase", "RuntimeError")
        assert span["plan.fingerprint"] == telemetry.named("torchrec.plan")[0]["plan.fingerprint"]
        assert span["memory.usage.process"] > 0


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("torchrec")).launch("torchrec_job.py").wait()


def test_the_job_has_the_same_losses_and_can_switch_us_off_alone(launched, job, tmp_path):
    def losses(finished):
        return sorted(line for line in finished.output.splitlines() if "final_loss" in line)

    bare = Job(tmp_path / "bare").ranks("torchrec_job.py", launcher=False).wait()
    job.ranks("torchrec_job.py", OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="torchrec").wait()
    assert losses(launched) == losses(bare) == losses(job) != []
    assert [span.name for span in job.telemetry.spans if "torchrec" in span.name] == []
    assert job.telemetry.named("all_to_all")


def test_other_ranks_wait_for_the_plan_and_steps_hold_the_all_to_alls(launched):
    telemetry = launched.telemetry
    telemetry.assert_whole()
    plan, wait = telemetry.one("torchrec.plan"), telemetry.one("torchrec.plan.wait")
    assert (plan["rank"], wait["rank"], wait["plan.fingerprint"]) == (
        0,
        1,
        plan["plan.fingerprint"],
    )
    assert len(telemetry.named("torchrec.model_parallel.init")) == 2
    for step in range(STEPS):
        assert {call["origin"] for call in telemetry.named("all_to_all", step=step)} == {"torchrec"}
        assert "ddp" in {call["origin"] for call in telemetry.named("all_reduce", step=step)}
    assert telemetry.total("pytorch.step.items") == 2 * STEPS * BATCH


def test_the_report_shows_the_plan(launched):
    plan = report(launched.out)["torchrec"]
    assert all(rank["estimated"] < rank["used"] < rank["capacity"] for rank in plan["ranks"])
    text = command("report", "--all", launched.out, "--html", launched.folder / "page.html").stdout
    for shown in (text, (launched.folder / "page.html").read_text()):
        for part in (
            "t_f3",
            "The fullest rank is",
            "but TrainPipelineSparseDist ran",
            "DDR by rank",
        ):
            assert part in shown


def test_the_report_says_why_planning_failed(job):
    code = (
        "import torch_otel; torch_otel.instrument()\n"
        "from tests.integration.instrumentors.torchrec.test_planner import *\n"
        "planner(constraints=pinned(1)).plan(model(1, rows=10**10), SHARDERS)"
    )
    job.fork("-c", f"import sys; sys.path.append({str(ROOT)!r})\n{code}")
    text = command("report", job.wait(succeeds=False).out).stdout
    assert "Planning failed (insufficient_storage)" in text
    assert "TiB short" in text
