import re
import sys

from tests.support.launching import JOBS, TORCH_OTEL, eventually, in_process, report


def run(job, *command, **settings):
    """Returns all that the job left in its folder, and the report on it."""
    start = job.start if command else job.fork
    options = {} if command else {"instrument": True}
    start(
        *command,
        JOBS / "secrets_job.py",
        "--token",
        "FAKEARGV",
        stall_timeout=0.5,
        **options,
        **settings,
    )
    eventually(lambda: any("in upload" in s["code.stacktrace"] for s in job.read().named("stall")))
    (job.folder / "go-on").touch()
    job.wait(succeeds=False)
    in_process("report", "--html", job.out / "page.html", "--perfetto", job.out / "steps", job.out)
    return "".join(path.read_text() for path in job.out.rglob("*") if path.is_file())


def test_no_secret_reaches_the_folder_or_the_page_and_the_cause_is_still_told(job):
    written = run(job, TORCH_OTEL, "run", "--", sys.executable)
    assert re.findall(".{0,80}FAKE[A-Z]+", written) == []
    for kept in ("upload https://***@bucket", "upload(api_key=", "epoch of mine", "failed_guard"):
        assert kept in written
    assert "file 3 is corrupt" in report(job.out)["findings"][0]["stacks"]["0"]
    assert "FAKEPASSWORD" in job.output  # the job's own traceback is its own


def test_none_leaves_out_messages_and_source_lines(job):
    written = run(job, export_text="none")
    assert re.findall(r"FAKE|is corrupt|gave up|upload\(|len\(mode", written) == []
    assert job.telemetry.one("rank.exit")["error.type"] == "RuntimeError"


def test_all_shows_that_each_secret_was_in_reach(job):
    found = set(re.findall("FAKE[A-Z]+", run(job, export_text="all")))
    kinds = "PASSWORD SIG INWORKER CHECKPOINT SOURCELINE COMMENT JSON"
    assert found >= {f"FAKE{kind}" for kind in kinds.split()}
    assert any(each.startswith("FAKEGUARD") for each in found)
