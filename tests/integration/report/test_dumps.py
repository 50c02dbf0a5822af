"""The dumps that this torch writes."""

from tests.support.launching import eventually, verdicts


def test_they_name_the_rank_that_left_a_call_out(job):
    job.ranks("dumping_job.py", ranks=3, launcher=False, TORCH_FR_BUFFER_SIZE=8)
    eventually(lambda: job.output.count("DUMPED") == 3 or "Traceback" in job.output)
    for form in ("pickle", "json"):
        assert verdicts(job.folder / form) == [("hang", [1], "not_arrived")], job.output
