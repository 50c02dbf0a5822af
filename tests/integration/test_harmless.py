"""The promises of docs/safety.md."""

import copy
import io
import os
import pickle
import random
import signal
import sys
import warnings
import weakref

import pytest
import torch

import torch_otel
from tests.support.launching import JOBS, Job, eventually, free_port
from tests.support.stack import Stack, sick_collector
from torch_otel.lifecycle import runtime as runtime_module
from torch_otel.lifecycle import session


def test_an_exception_in_any_hook_leaves_the_digest_unchanged(job, tap):
    job.fork(JOBS / "planted_faults_job.py", tap=tap).wait()
    (outcomes,) = job.results("outcomes")
    assert [part for part, (same, _) in outcomes.items() if not same] == []
    assert sum(fired for _, fired in outcomes.values()) > 30


def test_ranks_seeded_alike_keep_their_random_stream_and_make_unique_ids(record):
    random.seed(1)
    expected, ids = random.random(), []
    for _ in range(2):
        random.seed(1)
        recording = record()
        with torch_otel.step():
            pass
        ids += [span.id for span in recording.finish().spans]
        assert random.random() == expected
    assert len(set(ids)) == len(ids) > 4


def test_a_model_copies_saves_and_packages_with_no_trace_of_us(record, lone_world):
    from torch.package import PackageExporter

    def serialized():
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer, saved = torch.optim.Adam(model.parameters()), io.BytesIO()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        torch.save([copy.deepcopy(model), copy.deepcopy(optimizer)], saved)
        with PackageExporter(io.BytesIO()) as exporter:
            exporter.extern("torch.**")
            exporter.save_pickle("model", "model.pkl", model.module)
            return saved.getvalue(), sorted(exporter.dependency_graph.nodes), sorted(vars(model))

    lone_world()
    bare = serialized()
    record()
    saved, *rest = serialized()
    assert rest == list(bare[1:])
    assert b"otel" not in saved
    assert b"opentelemetry" not in saved


def test_sigterm_ends_a_blocked_rank_and_the_users_handler_runs(job):
    job.ranks("blocked_job.py", forked=False)
    eventually(lambda: job.output.count("ready") == 2)
    for process, status in zip(job.processes, (-signal.SIGTERM, 42), strict=True):
        process.terminate()
        assert process.wait(400) == status


@pytest.mark.parametrize("last_act", ["nothing", "uninstrument"])
def test_work_that_completes_during_shutdown_does_not_abort(job, last_act):
    job.ranks("leaving_job.py", last_act, forked=False)
    assert job.wait(succeeds=False).statuses == [0, 0]


@pytest.fixture(scope="module")
def bare_digests(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("bare")).ranks("ddp_job.py", launcher=False).wait().digests


def test_an_unwritable_folder_costs_one_line_a_rank(job, bare_digests):
    job.out = "/proc/read-only"  # which not even root can write
    assert job.ranks("ddp_job.py").wait().digests == bare_digests
    assert job.output.count("can't write") == 2


def test_a_full_disk_leaves_the_digest_and_whole_files(job, bare_digests):
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    code = (
        "import resource, runpy, sys, torch_otel; torch_otel.instrument(); sys.dont_write_bytecode = True\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"
        f"runpy.run_path('{JOBS / 'ddp_job.py'}', run_name='__main__')"
    )
    for rank in range(2):
        job.fork("-c", code, RANK=rank, **world)
    assert job.wait().digests == bare_digests
    assert "can't write" in job.output
    endings = {path.read_bytes()[-1:] for path in job.out.glob("*/*")}
    assert endings
    assert endings <= {b"", b"\n"}  # a file is empty if its first batch didn't fit


def test_no_tensor_value_or_stray_variable_is_exported(record, lone_world, monkeypatch):
    monkeypatch.setenv("NCCL_SECRET", "hunter2")
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    recording = record()
    lone_world()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(torch.full((4, 2), 2.0**40 + 2**20)):
        torch.distributed.all_reduce(batch)
        model(batch).sum().backward()
        optimizer.step()
    recording.spend(61)
    assert recording.flush().named("stall")
    telemetry = recording.finish()
    everything = repr([telemetry.spans, telemetry.points])
    assert "ddp.init" in everything
    assert "hunter2" not in everything
    assert "10995126" not in everything


BOTH = {
    "OTEL_TRACES_EXPORTER": "torch_otel_file,otlp",
    "OTEL_METRICS_EXPORTER": "torch_otel_file,otlp",
}


@pytest.mark.parametrize(
    ("kind", "protocol"), [("refusing", "grpc"), ("silent", "grpc"), ("slow", "http/protobuf")]
)
def test_a_sick_collector_leaves_the_status_the_random_stream_and_the_files(job, kind, protocol):
    with sick_collector(kind) as endpoint:
        otlp = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        job.fork(JOBS / "exporting_job.py", **BOTH, **otlp)
        eventually(
            lambda: len(job.read().named("step")) > 40
        )  # so neither steps nor files wait for it
        (job.folder / "stop").touch()
        assert job.wait(succeeds=False).statuses == [3]
    assert job.results("random") == [random.Random(0).random()]
    job.telemetry.assert_whole()
    assert len(job.telemetry.named("step")) == job.telemetry.count("pytorch.step.duration")
    assert len(job.output.splitlines()) < 15


def test_export_resumes_when_the_collector_returns(job):
    address = f"127.0.0.1:{free_port()}"
    otlp = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}", "OTEL_EXPORTER_OTLP_TIMEOUT": 1}
    with Stack(job.folder) as stack:
        stack.start_jaeger()
        job.fork(JOBS / "exporting_job.py", **BOTH, **otlp)
        eventually(lambda: "Failed to export" in job.output)
        stack.start_collector(grpc=address)
        assert eventually(lambda: stack.traces("exporting_job").named("step"))


def saving(tensor):
    torch.save(tensor, "unused")


@pytest.mark.skipif(not hasattr(torch.jit, "freeze"), reason="this torch has dropped TorchScript")
def test_torchscript_takes_patched_functions(record):
    frozen = torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 1).eval()))
    record()
    assert torch.nn.Sequential(frozen).eval().train().training
    assert "aten::save" in str(torch.jit.script(saving).graph)


def test_patched_functions_pickle_as_themselves(record):
    load = torch.load
    record()
    assert [pickle.loads(pickle.dumps(each)) for each in (load, torch.load)] == [load, torch.load]


def test_a_ranks_helper_process_does_not_pose_as_the_rank(job):
    job.ranks("helped_job.py", forked=False).wait()
    assert len(list(job.folder.glob("saved-*"))) == 4
    assert sorted(span["rank"] for span in job.telemetry.named("rank.exit")) == [0, 1]
    assert job.output.count("telemetry goes to") == 1


def test_a_forked_child_has_none_of_the_parents_points_however_soon_it_collects(job):
    output = job.start(sys.executable, JOBS / "forking_job.py").wait().output
    assert "parent has True" in output
    assert "child has False" in output


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="forks can't deadlock this way")
def test_gloos_threads_make_no_new_thread_states_that_could_deadlock_a_fork(job):
    (threads,) = job.ranks("thread_states_job.py", ranks=2).wait().results("threads")
    assert 0 < len(threads) == len(set(threads))


def test_torchs_warnings_name_the_same_lines_as_without_us(record, lone_world):
    def places():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            weight = torch.ones(1, requires_grad=True)
            torch.optim.SGD([weight, weight], lr=0.1)
            model = torch.nn.Linear(1, 1)
            torch.nn.parallel.DistributedDataParallel(model, check_reduction=True)
            iter(torch.utils.data.DataLoader([1], pin_memory=True))
        return [(warning.filename, warning.lineno) for warning in caught]

    lone_world()
    bare = places()
    record()
    assert places() == bare
    assert __file__ in [filename for filename, _ in bare]


def test_a_forked_child_keeps_its_parents_device_events_alive(record):
    record()
    runtime = session.current.runtime
    device = weakref.ref(runtime.recorder.device)
    if (child := os.fork()) == 0:
        replaced = runtime.recorder.device is not device()
        os._exit(0 if replaced and device() in runtime_module._inherited else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_a_real_fork_cancels_an_unanswered_export_which_is_then_sent_again(job):
    job.start(sys.executable, JOBS / "fork_during_export_job.py").wait()
    assert job.results("outcome") == [{"export": "SUCCESS", "child": 0}]
