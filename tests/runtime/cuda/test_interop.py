"""PyTorch and CuPy on a real GPU: `pytest -m gpu`. That also runs the other tests here on the real driver and NCCL."""

import numpy as np
import pytest

from tests.harness import assert_close, function_text, random
from tests.runtime.cuda.modules import CHAIN, DOUBLE, W, chain, mesh

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("load", ["real cuda"], indirect=True)]


@pytest.fixture
def torch(load):
    return pytest.importorskip("torch")


@pytest.fixture
def cupy(load):
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("shares_stream", [False, True])
def test_torch_tensors_that_are_still_being_computed(load, torch, shares_stream):
    side = torch.cuda.Stream()
    step = load(CHAIN, stream=side if shares_stream else None)["main"].bind(w=torch.from_numpy(W).cuda())
    results, inputs = [], [random(33, 24, seed=seed) for seed in range(4)]
    with torch.cuda.stream(side):
        for x in inputs:
            negated = torch.from_numpy(-x.T.copy()).cuda()
            torch.cuda._sleep(10_000_000)
            results.append(torch.stack([*map(torch.from_dlpack, step((-negated).T))]))
    side.synchronize()
    assert_close(torch.stack(results).cpu().numpy(), np.stack([*map(chain, inputs)]))


def test_bfloat16_goes_both_ways(load, torch):
    x = torch.randn(5, 7, dtype=torch.bfloat16, device="cuda")
    function = load(function_text("x + x", {"x": ((4, 7), "bfloat16")}))["main"]
    assert torch.equal(torch.from_dlpack(function(x[1:])), x[1:] + x[1:])


def test_cupy_arrays_by_either_protocol(load, cupy):
    class OnlyInterface:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    with cupy.cuda.Stream(non_blocking=True) as stream:
        function, x = load(DOUBLE, stream=stream)["main"], cupy.asarray(W)
        assert_close(cupy.from_dlpack(function(x[::-1] * 1)).get(), 2 * W[::-1])
        assert_close(cupy.asarray(function(OnlyInterface((x * 1)[:, ::2]))).get(), 2 * W[:, ::2])


def test_a_mesh_leaves_the_current_device_as_it_was(load, torch):
    step, x = load(CHAIN, mesh(2, w="S[0]"))["main"].bind(w=W), random(5, 24)
    with torch.cuda.device(1):
        for _ in range(3):
            assert_close(np.stack(step(torch.from_numpy(x).cuda())), chain(x))
        assert torch.cuda.current_device() == 1
