import pytest


@pytest.fixture(scope="module", params=["nccl", "nccl2"])
def backend(request):
    from torch.distributed import distributed_c10d

    if request.param == "nccl2" and not hasattr(distributed_c10d, "_nccl2_options"):
        pytest.skip("the nccl2 backend needs torch 2.14")
    return request.param
