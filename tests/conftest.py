import os

import pytest
from hypothesis import settings

import torch_otel
from tests.support import forking, programs
from tests.support.launching import Job
from tests.support.recording import Recording

settings.register_profile(
    "seeded", derandomize=True, max_examples=100, deadline=None, database=None
)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="skip tests that start a job, a server or a browser"
    )


def pytest_configure(config):
    programs.quick = config.getoption("--quick")


def pytest_sessionfinish():
    forking.close_servers()


@pytest.fixture
def record(caplog, request):
    """Makes a Recording. Any fault that the guard swallows fails the test."""
    made = []
    yield lambda *args, **kwargs: made.append(Recording(*args, **kwargs)) or made[-1]
    torch_otel.uninstrument()
    for recording in made:
        recording.provider.shutdown()
    logged = [*caplog.get_records("call"), *caplog.records]
    faults = [entry for entry in logged if "fault in" in entry.getMessage()]
    assert not faults or request.node.get_closest_marker("plants_faults"), faults[0].exc_text


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as started:
        yield started


@pytest.fixture
def lone_world():
    """A real Gloo group of one rank, made after whatever the test set up before asking for it."""
    import torch.distributed as dist

    yield lambda: dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(scope="module", params=["hooks", "dispatcher"])
def tap(request):
    import torch.distributed as dist

    if request.param == "hooks" and not hasattr(dist.ProcessGroup, "register_pre_hook"):
        pytest.skip("ProcessGroup hooks need torch 2.14")
    return request.param
