import os
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest

from tests.support.launching import (
    ROOT,
    SCRIPTS,
    TORCH_OTEL,
    command,
    eventually,
    free_port,
)


def test_run_passes_on_the_exit_status_and_says_when_nothing_was_recorded(tmp_path):
    result = command("run", "--out", tmp_path, "--", sys.executable, "-c", "raise SystemExit(7)")
    assert result.returncode == 7
    assert "nothing was recorded" in result.stderr


def test_run_warns_of_a_misspelt_setting_and_gives_a_failed_job_no_all_clear(tmp_path):
    code = "import torch_otel\nwith torch_otel.step(): pass\nraise SystemExit(7)"
    result = command("run", "--", sys.executable, "-c", code, out=tmp_path, trace_evry=1)
    assert "OTEL_PYTHON_TORCH_TRACE_EVRY is not a setting" in result.stderr
    assert "The job ended with status 7." in result.stdout
    assert ", 1 steps." in command("report", out=tmp_path).stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_run_passes_on_signals(job, number):
    code = f"import signal as s, time; s.signal({int(number)}, lambda *a: exit(42)); print('up'); time.sleep(99)"
    job.start(TORCH_OTEL, "run", "--", sys.executable, "-c", code)
    eventually(lambda: "up" in job.output)
    job.processes[0].send_signal(number)
    assert job.wait(succeeds=False).statuses == [42]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run"], "needs a command"),
        (["run", "--", "train.py"], "did you mean: python train.py"),
        (["run", "--out", "/dev/null/x", "--", "true"], "can't make the output folder"),
        (["report", "--header", "nonsense", "x"], "Name: value"),
    ],
)
def test_bad_arguments_give_the_cause_and_status_two(arguments, cause):
    result = command(*arguments)
    assert (result.returncode, cause in result.stderr) == (2, True)


def test_doctor_lists_versions_and_patches_and_finds_a_dead_endpoint():
    endpoint = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    result = command("doctor", OTEL_PYTHON_TORCH_TRACE_EVRY=1, **endpoint)
    problems = [line for line in result.stdout.splitlines() if "PROBLEM" in line]
    assert (result.returncode, len(problems)) == (1, 2), result.stdout
    assert "TRACE_EVRY is not a setting" in problems[0]
    assert "refuses" in problems[1]
    assert "DistributedDataParallel.__init__" in result.stdout
    assert "fault" not in result.stderr


@pytest.mark.parametrize(("source", "demo"), [("wheel", []), ("git", ["input-bound"])])
def test_the_demo_runs_when_installed_outside_the_checkout(job, tmp_path, source, demo):
    def run(*words, **options):
        subprocess.run([str(word) for word in words], check=True, **options)

    uv, clone, target = SCRIPTS / "uv", tmp_path / "clone", tmp_path / "environment"
    shutil.copytree(
        ROOT, clone, ignore=shutil.ignore_patterns(".*", "tests", "torch-otel-runs", "__pycache__")
    )
    if source == "wheel":
        run(uv, "build", "--quiet", "--wheel", "--python", sys.executable, clone)
        (requirement,) = clone.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
            run("git", *words, cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    run(uv, "venv", "--quiet", "--python", sys.executable, target)
    run(uv, "pip", "install", "--quiet", "--python", target, "--no-deps", requirement)
    shutil.rmtree(clone)
    # The dependencies are this environment's. Its .pth files, and so the checkout, aren't followed.
    (site,) = target.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    output = job.start(target / "bin" / "torch-otel", "demo", *demo, PATH=os.defpath).wait().output
    for part in (
        "step 30/30",
        "Step time",
        "all_reduce",
        "localhost:16686",
    ):
        assert part in output
    assert len(list(job.out.glob("*/report.html"))) == 1


@pytest.mark.parametrize(("demo", "span"), [("hang", "stall"), ("pipeline", "send")])
def test_the_other_demos_run(job, demo, span):
    assert demo in command("demo", "--list").stdout.split()
    script = ROOT / "instrumentors" / "opentelemetry" / "instrumentation" / "pytorch" / "demo.py"
    copy = shutil.copy(script, job.folder / "train.py")
    assert job.launch(copy, demo, stall_timeout=3).wait().telemetry.named(span)
