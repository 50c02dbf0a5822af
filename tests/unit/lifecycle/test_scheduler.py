import pytest

import torch_otel
from torch_otel.lifecycle import scheduler

KUBERNETES = {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}
RAY = '{"metadata": {"job_name": "sweep", "job_submission_id": "raysubmit_1"}}'


@pytest.mark.parametrize(
    ("variables", "host", "job"),
    [
        ({}, "laptop", []),
        ({"SLURM_JOB_ID": "41", "SLURM_JOB_NAME": "llama"}, "n1", ["slurm", "llama", "41"]),
        (KUBERNETES, "llama-7b-worker-3", ["kubernetes", "llama-7b"]),
        (KUBERNETES, "llama-0-x7k2p", ["kubernetes", "llama"]),
        (
            KUBERNETES | {"OTEL_RESOURCE_ATTRIBUTES": "k8s.job.name=own, k8s.job.uid=9f"},
            "pod",
            ["kubernetes", "own", "9f"],
        ),
        (KUBERNETES | {"RAY_JOB_CONFIG_JSON_ENV_VAR": RAY}, "pod", ["ray", "sweep", "raysubmit_1"]),
        ({"RAY_JOB_ID": "0100", "RAY_JOB_CONFIG_JSON_ENV_VAR": "{"}, "n1", ["ray", "0100"]),
    ],
)
def test_the_schedulers_name_and_id(monkeypatch, variables, host, job):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("socket.gethostname", lambda: host)
    assert list(scheduler.attributes().values()) == job


@pytest.mark.parametrize(
    ("given", "links"), [(f" 00-{'AB' * 16}-{'cd' * 8}-01\n", 1), ("00-nonsense", 0), ("", 0)]
)
def test_steps_link_to_the_workflow_that_started_the_job(monkeypatch, record, given, links):
    monkeypatch.setenv("TRACEPARENT", given)
    recording = record()
    for _ in range(2):
        with torch_otel.step():
            pass
    roots = recording.finish().named("step")
    assert [root.links for root in roots] == [[("ab" * 16, "cd" * 8)] * links] * 2
