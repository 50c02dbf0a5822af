from tests.support import gpu

pytestmark = gpu.only_simulated


def run(job, fault):
    return job.ranks(
        "driver_faults_job.py", fault, ranks=1, stall_timeout=1, **gpu.simulated()
    ).wait()


def test_a_blocked_query_freezes_neither_the_job_nor_the_watchdog(job):
    telemetry = run(job, "blocks").telemetry
    assert "wait_for_a_stall" in telemetry.named("stall")[-1]["code.stacktrace"]
    assert telemetry.count("pytorch.step.duration") == 5


def test_a_devices_error_is_exported_as_the_jobs_and_is_no_fault_of_ours(job):
    telemetry = run(job, "fails").telemetry
    assert telemetry.one("device.error").error == "CUDA error: device-side assert triggered"
    assert telemetry.total("torch_otel.errors") == 0
    assert telemetry.count("pytorch.step.duration") == 12
