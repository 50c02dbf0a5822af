import pytest

from tests.support.launching import JOBS, LAUNCHER, Job, eventually, torchrun
from tests.support.stack import Stack


@pytest.fixture
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as started:
        started.start_jaeger()
        started.start_collector()
        started.start_prometheus(impatient={"> 180\n": "> 10\n", "for: 5m": "for: 1s"})
        yield started


def test_the_straggler_and_stall_rules_name_the_rank_and_host_of_a_real_job(stack, job):
    arguments = ["--fault", "forward", "--delay", 0.1, "--steps", 10_000, "--work", 0.02]
    with Job(job.folder / "slow") as slow:
        slow.start(
            LAUNCHER,
            *torchrun(),
            JOBS / "faulty_job.py",
            *arguments,
            **stack.settings("grpc", "slow"),
        )
        job.start(
            LAUNCHER,
            *torchrun(),
            JOBS / "ddp_job.py",
            "--fault",
            "hang",
            **stack.settings("grpc", "stuck"),
        )
        for alert, run in (("TorchStraggler", "slow"), ("TorchJobStalled", "stuck")):
            firing = f'ALERTS{{alertname="{alert}",alertstate="firing",pytorch_run_id="{run}",pytorch_rank="1"}}'
            ((labels, _),) = eventually(lambda firing=firing: stack.query(firing), 120)
            assert labels["host_name"]
    assert stack.query('ALERTS{alertname="TorchJobStalled",pytorch_run_id!="stuck"}') == []
