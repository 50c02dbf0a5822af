import pytest


@pytest.mark.parametrize("group", ["kept", "replaced"])
def test_freeing_a_ddp_model_lets_gloos_thread_finish_and_frees_the_group(job, group):
    assert job.ranks("freed_model_job.py", group).wait().results("alive") == [[False, False]] * 2
