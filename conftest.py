"""What the tests and the accuracy benchmark share."""

import functools
import os

import pytest
from hypothesis import settings

import torch_otel
from tests.support import forking, recorded
from tests.support.launching import Job
from tests.support.recording import Recording

settings.register_profile(
    "seeded", derandomize=True, max_examples=100, deadline=None, database=None
)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--live", action="store_true", help="run recorded jobs again, and judge those")
    parser.addoption("--record", action="store_true", help="the same, and store their runs")


def is_live(config):
    return config.getoption("--live") or config.getoption("--record")


def is_unit(node):
    return node.nodeid.startswith("tests/unit/")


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


@pytest.fixture(scope="session")
def run_of(request, tmp_path_factory):
    """Gives the recorded run of one of `cases.CASES`."""

    @functools.cache
    def get(name):
        folder = tmp_path_factory.mktemp(name)
        if not is_live(request.config):
            return recorded.opened(name, folder)
        job = recorded.live(name, folder)
        if request.config.getoption("--record"):
            recorded.store(name, job)
        return job

    return get


@pytest.fixture
def job(request, tmp_path):
    assert not is_unit(request.node), "a unit test starts no job"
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


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        # The report can't tell the two apart, so only one is recorded.
        is_recorded = is_unit(metafunc.definition) and not metafunc.config.getoption("--live")
        backends = ["nccl"] if is_recorded else ["nccl", "nccl2"]
        metafunc.parametrize("backend", backends, indirect=True, scope="module")


@pytest.fixture(scope="module")
def backend(request):
    if request.param == "nccl2":
        from torch.distributed import distributed_c10d

        if not hasattr(distributed_c10d, "_nccl2_options"):
            pytest.skip("the nccl2 backend needs torch 2.14")
    return request.param
