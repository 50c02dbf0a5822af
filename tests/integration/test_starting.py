"""The ways in, and the way out."""

import gc
import importlib.util
import sys

import pytest
import torch

import torch_otel
from tests.support import cases
from tests.support.launching import (
    JOBS,
    LAUNCHER,
    SCRIPTS,
    TO_FILES,
    Job,
    free_port,
)

API_JOB = JOBS / "api_job.py"


@pytest.mark.parametrize("how", ["spawn", "fork", "forkserver", "late"])
def test_ranks_started_by_multiprocessing_deliver_their_last_step(job, how):
    telemetry = job.fork(API_JOB, how, free_port()).wait().telemetry
    telemetry.assert_whole()
    assert [len(telemetry.children(root)) for root in telemetry.named("step")] == [2, 2, 2]
    assert len(telemetry.named("all_reduce", origin="ddp")) == 6
    assert len(telemetry.named("init_process_group")) == (0 if how == "late" else 2)
    assert telemetry.count("pytorch.step.duration") == 6
    assert len(list(job.out.iterdir())) == 1  # the parent stayed dormant


def test_a_single_process_starts_no_thread_until_it_trains(job):
    telemetry = job.fork(API_JOB, "alone").wait().telemetry
    assert job.results("threads") == [1]
    assert [(s["rank"], s.service) for s in telemetry.named("step")] == [(0, "api_job")] * 3


def test_instrument_under_the_launcher_records_once(job):
    job.start(
        LAUNCHER, "--torch_trace_first", 2, sys.executable, API_JOB, "alone", **TO_FILES
    ).wait()
    assert len(job.telemetry.named("step")) == 2
    assert job.telemetry.count("pytorch.step.duration") == 3


def test_an_exception_that_spawn_swallows_is_exported(job):
    end = job.fork(API_JOB, "failing").wait(succeeds=False).telemetry.one("rank.exit")
    assert (end["error.type"], end.error) == ("ValueError", "planted")


def test_the_launcher_imports_neither_torch_nor_our_machinery(job):
    code = "import sys; print([m in sys.modules for m in ('torch_otel', 'torch', 'torch_otel.lifecycle.runtime')])"
    job.start(LAUNCHER, sys.executable, "-c", code).wait()
    assert job.output.strip() == "[True, False, False]"


def test_instrument_works_before_torch_is_imported_and_parts_can_be_disabled(job):
    code = f"import torch_otel; torch_otel.instrument(); exec(open('{JOBS / 'ddp_job.py'}').read())"
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 1, "RANK": 0}
    job.start(
        sys.executable,
        "-c",
        code,
        OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="pytorch_ddp, torchrec",
        **world,
    )
    telemetry = job.wait().telemetry
    assert (len(telemetry.named("step")), len(telemetry.named("all_reduce"))) == (12, 12)
    assert telemetry.named("ddp.init") == []


@pytest.mark.parametrize(
    ("first", "saves"),
    [
        ("accelerate", "accelerate.Accelerator(cpu=True).save_state('saved')"),
        ("safetensors.torch", "safetensors.torch.save_file({}, 'saved')"),
    ],
)
def test_a_library_may_be_what_first_imports_torch(job, first, saves):
    package = first.partition(".")[0]
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    code = f"import torch_otel; torch_otel.instrument(); import {first}; {saves}"
    telemetry = job.start(sys.executable, "-c", code).wait().telemetry
    assert telemetry.one("checkpoint.save")["checkpoint.api"].startswith(package)
    assert job.output.count("torch-otel:") == 1  # where telemetry goes


def test_uninstrument_restores_everything(record, tap):
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp
    from torch.optim import optimizer

    def snapshot():
        modules = [
            m
            for name, m in list(sys.modules.items())
            if name.startswith("torch") and "otel" not in name
        ]
        spaces = [vars(module) for module in modules if type(module) is type(sys)]
        spaces += [vars(c) for s in spaces for c in list(s.values()) if issubclass(type(c), type)]
        hooks = [
            *optimizer._global_optimizer_pre_hooks,
            *optimizer._global_optimizer_post_hooks,
            *gc.callbacks,
        ]
        kernels = torch._C._dispatch_get_registrations_for_dispatch_key("BackendSelect")
        functions = {
            (id(s) if type(s) is dict else s.get("__module__"), k, id(v), id(v.__code__))
            for s in spaces
            for k, v in s.items()
            if type(v) is type(snapshot) and not k.startswith("__torch_otel_")
        }
        return functions, hooks, sorted(kernels)

    before = snapshot()
    record(tap=tap)
    with torch_otel.step():
        assert all(now != then for now, then in zip(snapshot(), before, strict=True))
    torch_otel.uninstrument()
    functions, *rest = snapshot()
    assert before[0] <= functions
    assert rest == list(before[1:])


def test_shutting_down_the_users_provider_loses_no_step(record):
    recording = record()
    with torch_otel.step():
        pass
    recording.provider.shutdown()
    assert len(recording.exported().named("step")) == 1


def test_the_api_does_nothing_when_not_instrumented():
    with torch_otel.step():
        torch_otel.add_items(tokens=1)
        torch_otel.set_step(3)
    assert torch_otel.flush()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_otel.add_items(tokens=torch.tensor(3)), "Python number, not Tensor"),
        (lambda: torch_otel.add_items(tokens=-1), "0 or more"),
        (lambda: torch_otel.set_step("7"), "whole number"),
        (lambda: torch_otel.wait_counter(len), "needs a name"),
        (lambda: torch_otel.instrument(trace_every=-1), "trace_every must be"),
    ],
)
def test_bad_arguments_raise_with_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_two_agents_as_two_nodes_give_one_trace_per_step_and_one_report(tmp_path):
    port, shared = free_port(), tmp_path / "shared"
    nodes = [Job(tmp_path / f"node{index}") for index in range(2)]
    with nodes[0], nodes[1]:
        for index, node in enumerate(nodes):
            node.out = shared
            agent = [
                SCRIPTS / "torchrun",
                "--nnodes",
                2,
                "--node-rank",
                index,
                "--master-port",
                port,
            ]
            node.start(SCRIPTS / "torch-otel", "run", "--", *agent, JOBS / "ddp_job.py")
        assert ["Step time" in node.wait().output for node in nodes] == [True, False]
    telemetry = nodes[0].telemetry
    telemetry.assert_whole()
    assert [len(telemetry.children(root)) for root in telemetry.named("step")] == [2] * 12


def test_an_elastic_restart_gives_new_traces_never_merged_ones(job):
    cases.restarted_under_one_name(job)
    telemetry = job.telemetry
    roots = telemetry.named("step", step=0)
    assert len({root.trace for root in roots}) == len({root["attempt.id"] for root in roots}) == 2
    assert [len(telemetry.children(root)) for root in roots] == [2, 2]
