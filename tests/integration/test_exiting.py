"""A disk or a collector that never answers doesn't keep the job. benchmarks/accuracy times the exits."""

import sys

from tests.support.launching import JOBS, LAUNCHER, TORCH_OTEL
from tests.support.stack import sick_collector


def test_a_hung_folder_lets_the_job_exit_with_what_was_written_before(job):
    job.ranks("sick_disk_job.py", "hung", ranks=1).wait()
    assert job.results("flushed") == [True, False]
    assert job.telemetry.step_values("step.number")[:3] == [0, 1, 2]


def test_a_hung_disk_under_the_jobs_code_costs_only_its_source_lines(job):
    telemetry = job.ranks("sick_disk_job.py", "sources", ranks=1).wait().telemetry
    assert len(telemetry.steps()) == 20
    assert '"code": null' in telemetry.one("rank.exit")["run.interruptions"][0]


def test_what_a_full_disk_refused_is_written_once_it_has_room(job):
    telemetry = job.ranks("sick_disk_job.py", "full", ranks=1).wait().telemetry
    assert job.results("flushed") == [True, False]
    assert telemetry.step_values("step.number") == list(range(20))
    telemetry.assert_whole()


def test_run_gives_up_on_a_folder_that_hangs_and_keeps_the_jobs_status(job):
    code = (
        "import os, time, torch_otel\n"
        "with torch_otel.step(): pass\n"
        "torch_otel.flush(400)\n"
        "os.mkfifo(os.path.join(os.environ['OTEL_PYTHON_TORCH_OUTPUT_DIR'], 'hung', 'report.html'))\n"
        "raise SystemExit(7)"
    )
    job.start(TORCH_OTEL, "run", "--", sys.executable, "-c", code, run_id="hung")
    assert job.wait(succeeds=False).statuses == [7]
    assert "doesn't answer" in job.output


def test_the_stock_launchers_exporters_do_not_wait_out_their_own_timeout(job):
    with sick_collector("silent") as endpoint:
        otlp = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_TIMEOUT": 3600}
        (job.folder / "stop").touch()
        job.start(LAUNCHER, sys.executable, JOBS / "exporting_job.py", **otlp)
        assert job.wait(succeeds=False).statuses == [3]
