"""Profiles of real jobs: planned ahead, and asked for through a folder and through `serve`."""

import json
from pathlib import Path

import pytest

from tests.support import gpu
from tests.support.launching import Job, eventually, in_process, report
from tests.support.serving import Server


def has_steps(source):
    found = in_process("report", "--json", source)
    return (
        found.returncode == 0
        and [r["steps"] > 3 for r in json.loads(found.stdout)["ranks"]] == [True] * 2
    )


def names(entries):
    return {each["name"] for each in entries}


@pytest.mark.parametrize("kind", ["even", "compiled"])
def test_planned_steps_are_profiled_and_change_nothing(job, tmp_path, kind):
    job.ranks("profiled_job.py", kind, 10, profile_steps="3-5").wait()
    with Job(tmp_path / "bare") as bare:
        assert bare.ranks("profiled_job.py", kind, 10, launcher=False).wait().results(
            "result"
        ) == job.results("result")
    summary = report(job.out)
    profile = summary["profile"]
    assert (profile["ranks"], profile["steps"], profile["kernels"]) == ([0, 1], [3, 4, 5], None)
    assert "aten::addmm" in names(profile["operators"])
    assert (names(profile["modules"]) >= {"embed", "ranker", "head"}) == (kind == "even")
    assert not any("skipped" in note for note in summary["notes"])
    assert json.loads(Path(profile["traces"]["1"]).read_text())["distributedInfo"]["rank"] == 1
    traces = report(Path(profile["traces"]["1"]).parent)
    assert (traces["world_size"], traces["steps"]) == (2, 3)


def test_a_running_job_is_profiled_through_its_folder_until_it_has_ended(job):
    job.ranks("profiled_job.py", "even", 10**6)
    eventually(lambda: has_steps(job.out))
    assert "has no rank 5" in in_process("profile", "--ranks", "1,5", job.out).stderr
    asked = in_process("profile", "--json", "--ranks", "1", "--steps", "2", job.out)
    assert asked.returncode == 0, asked.stderr
    assert (json.loads(asked.stdout)["ranks"], len(json.loads(asked.stdout)["steps"])) == ([1], 2)
    assert "aten::addmm" in in_process("profile", job.out).stdout
    (job.folder / "stop").touch()
    assert report(job.wait().out)["profile"]["ranks"] == [0, 1]
    ended = in_process("profile", job.out)
    assert (ended.returncode, "the job has ended" in ended.stderr) == (2, True)


def test_a_running_job_is_profiled_through_serve(job, tmp_path):
    with Server(tmp_path / "server") as server:
        sending = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_METRICS_EXPORTER": "none"}
        sending |= {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{server.url}/v1/traces"}
        assert "no job" in in_process("profile", server.url).stderr
        job.ranks("profiled_job.py", "even", 10**6, **sending)
        eventually(lambda: [run for run in server.runs().values() if run["steps"] > 3])
        asked = in_process("profile", "--json", server.url)
        assert asked.returncode == 0, asked.stderr
        assert "embed" in names(json.loads(asked.stdout)["modules"])


def test_a_hung_job_gets_an_answer(job):
    job.ranks("profiled_job.py", "hangs", 10, stall_timeout=2)
    eventually(lambda: "never arrived" in in_process("report", job.out).stdout)
    assert "the job is stuck. Rank 1" in in_process("profile", job.out).stderr


@pytest.mark.parametrize("steps", ["3-6", "7-8"])
def test_ours_gives_way_to_the_jobs_own_profiler(job, steps):
    job.ranks("profiled_job.py", "profiles_itself", 10, profile_steps=steps).wait()
    summary = report(job.out)
    assert (job.results("own"), summary["profile"]) == ([True, True], None)
    assert any("a profiler of its own" in note for note in summary["notes"])


LOOP = """
import contextlib, os, threading, torch
model, compilations = torch.nn.Linear(4, 1), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(steps):
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
def on_a_thread(steps):
    (thread := threading.Thread(target=train, args=[steps])).start()
    thread.join()
"""
AWKWARD = {
    "threads": ("on_a_thread(4); on_a_thread(8)", "off its main thread"),
    "another kind": ("train(4)\nwith torch.autograd.profiler.emit_itt(): train(4)", "of its own"),
    "forks": (
        "train(4)\nif not os.fork(): os._exit(torch.autograd._profiler_enabled())\n"
        "assert os.wait()[1] == 0\ntrain(8)",
        None,
    ),
    "compiles": (
        "train(4)\nmodel = torch.compile(model, backend=lambda g, _: compilations.append(1) or g)\n"
        "train(8)\nassert compilations == [1]",
        None,
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_a_job_does_in_the_middle_of_a_profile_is_safe(job, name):
    code, refusal = AWKWARD[name]
    job.fork("-c", LOOP + code, instrument=True, profile_steps="3-5").wait()
    summary = report(job.out)
    assert "global hooks" not in job.output
    assert refusal in str(summary["notes"]) if refusal else len(summary["profile"]["steps"]) == 3


GRAPHED = """
import torch
weight = torch.nn.Parameter(torch.ones(4, device="cuda"))
optimizer, graph = torch.optim.SGD([weight], lr=0.1), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    torch.cuda._sleep(1000)
for _ in range(6):
    graph.replay()
    weight.sum().backward()
    optimizer.step()
"""


def test_a_job_with_cuda_graphs_is_refused(job):
    job.fork("-c", GRAPHED, instrument=True, profile_steps="2-3", **gpu.for_ranks(1)).wait()
    assert any("CUDA graphs" in note for note in report(job.out)["notes"])


@pytest.mark.parametrize("words", [["--steps", "0"], ["--steps", "51"], ["--ranks", "two"]])
def test_bad_arguments_are_refused(words):
    refused = in_process("profile", *words)
    assert (refused.returncode, words[0] in refused.stderr) == (2, True)
