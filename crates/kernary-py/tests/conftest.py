import pytest
import torch


def _cuda():
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU here")
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return _cuda() if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def cuda():
    return _cuda()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
