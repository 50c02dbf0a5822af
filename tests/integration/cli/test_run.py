"""`torch-otel run` makes no difference to the job."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.launching import LAUNCHER, TORCH_OTEL, environment, eventually

COUNTS_SIGNALS = """
import os, signal, time
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
print("pid", os.getpid())
while not got: time.sleep(0.01)
time.sleep(1.5)
print("signals", len(got))
"""
SHELL_COUNTS_SIGNALS = (
    "n=0; trap 'n=$((n+1))' TERM; echo pid $$; while [ $n = 0 ]; do sleep 0.05; done; "
    "sleep 1.5; echo signals $n"
)
OWN_PROVIDERS = """
from opentelemetry import metrics, trace
tracer, counter = trace.get_tracer("job"), metrics.get_meter("job").create_counter("tokens")
with tracer.start_as_current_span("before"): pass
decorated = tracer.start_as_current_span("decorated")(lambda: None)
assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
import copy, pickle
tracer, counter = pickle.loads(pickle.dumps(tracer)), copy.deepcopy(counter)

import torch_otel
from opentelemetry.sdk.metrics import MeterProvider, export as metric_export
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
spans, reader, provider = InMemorySpanExporter(), metric_export.InMemoryMetricReader(), TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider([reader]))
with torch_otel.step(), tracer.start_as_current_span("after"):
    counter.add(3)
    decorated()
assert trace.get_tracer_provider() is provider
assert [span.name for span in spans.get_finished_spans()] == ["decorated", "after"]
assert '"value": 3' in reader.get_metrics_data().to_json()
"""


def started(job, *command):
    job.start(TORCH_OTEL, "run", "--", *command)
    return int(eventually(lambda: job.output.partition("pid ")[2].partition("\n")[0]))


@pytest.mark.parametrize("to", ["run alone", "each by its id", "the group", "the group of a shell"])
def test_one_signal_reaches_the_job_once(job, to):
    shell = to.endswith("shell")
    pid = started(
        job,
        *(
            ("bash", "-c", SHELL_COUNTS_SIGNALS)
            if shell
            else (sys.executable, "-c", COUNTS_SIGNALS)
        ),
    )
    top = job.processes[0].pid
    for each in {"run alone": [top], "each by its id": [top, pid]}.get(to, [-top]):
        os.kill(each, signal.SIGTERM)
    assert "signals 1\n" in job.wait().output


def test_the_job_dies_with_run(job):
    status = Path(f"/proc/{started(job, sys.executable, '-c', COUNTS_SIGNALS)}/status")
    job.processes[0].kill()
    assert eventually(lambda: "State:\tS" not in subprocess.getoutput(f"cat {status}"))


ECHO = "import json, sys; print('words', json.dumps(sys.argv[1:]))"
WORDS = ["--config", "a.yaml", "--ver", "--h", "--out", "--", "--t=1 2", "", "-", "$HOME", "é"]


@pytest.mark.parametrize(
    "start", [(TORCH_OTEL, "run", "--"), (TORCH_OTEL, "run", "--out", "x"), (LAUNCHER, "--")]
)
def test_the_jobs_words_reach_it_as_typed(job, start):
    job.start(*start, sys.executable, "-c", ECHO, *WORDS, OTEL_LOGS_EXPORTER="none").wait()
    assert f"words {json.dumps(WORDS)}\n" in job.output


def test_the_jobs_own_sitecustomize_runs_and_its_path_is_its_own(job):
    (site := job.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text("mine = True")
    code = "import sitecustomize, sys; print(sitecustomize.mine, 'torch_otel' in sys.modules, sys.path)"
    job.start(sys.executable, "-c", code, PYTHONPATH=site).wait()
    job.start(TORCH_OTEL, "run", "--", sys.executable, "-c", code, PYTHONPATH=site).wait()
    bare, ours = job.output.splitlines()[:2]
    assert ours == bare.replace("True False", "True True") != bare


def test_a_python_without_our_package_runs_the_job_in_silence(job):
    python = Path(sys.base_prefix, "bin", "python3")
    job.start(TORCH_OTEL, "run", "--", python, "-c", "print('trained')").wait()
    assert [line[:32] for line in job.output.splitlines()] == [
        "trained",
        "torch-otel: nothing was recorded",
    ]


def test_a_script_with_no_first_line_starts_as_in_a_shell(job):
    (script := job.folder / "train").write_text('echo "trained with $1"')
    script.chmod(0o755)
    assert "trained with a b" in job.start(TORCH_OTEL, "run", "--", script, "a b").wait().output


def test_inherited_descriptors_stay_open(job):
    assert (
        "passed through"
        in job.start("bash", "-c", f"{TORCH_OTEL} run -- cat <(echo passed through)").wait().output
    )


def test_where_it_cannot_write_it_warns_and_trains(job, tmp_path):
    words = [
        TORCH_OTEL,
        "run",
        "--",
        sys.executable,
        "-c",
        "import torch_otel\nwith torch_otel.step(): pass",
    ]
    result = subprocess.run(  # not even root can write there
        words,
        cwd="/proc",
        env=environment(TMPDIR=tmp_path),
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"writing to {tmp_path}" in result.stderr
    assert ", 1 steps." in result.stdout


def test_the_jobs_own_providers_get_its_telemetry_and_our_files_get_ours(job):
    telemetry = (
        job.start(TORCH_OTEL, "run", "--", sys.executable, "-c", OWN_PROVIDERS).wait().telemetry
    )
    assert (len(telemetry.named("step")), len(telemetry.named("before"))) == (1, 1)
    assert telemetry.count("pytorch.step.duration") == 1
