from tests.support import gpu
from tests.support.launching import report


def test_a_slow_host_is_named_and_one_that_waits_for_the_gpu_is_not(job):
    cases = "many_kernels", "reads_back"
    job.ranks("host_bound_job.py", *cases, ranks=1, launcher=False, **gpu.for_ranks(1)).wait()
    bound, waiting = (report(job.out, "--run", case)["bottlenecks"] for case in cases)
    assert bound[0]["cause"] == "host_bound"
    assert bound[0]["where"]["function"] == "issue_kernels"
    assert "host_bound" not in [each["cause"] for each in waiting]
