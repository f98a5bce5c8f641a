"""Kernels that we did not write check the simulator's tensor cores and pipelines, and that it raises no false alarm."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

from shardforge.simulator import FaultKind, Module, SimulatorFault
from tests.simulator.nvrtc import CUTLASS, kernel_source, ptx_of
from tests.simulator.running import launch, module_of

erf = np.vectorize(math.erf)


def gemm_ptx(**macros):
    return ptx_of(kernel_source("cutlass_gemm"), *CUTLASS, *(f"-D{name}={value}" for name, value in macros.items()))


def half_gemm_ptx():
    return gemm_ptx(ELEMENT="half_t", ACTIVATION="GELU", B_LAYOUT="RowMajor", STAGES=3, MMA_DEPTH=16)


def shared_bytes(module):
    launch(module.kernel("shared_bytes"), 1, 1, size := np.zeros(1, np.int32))
    return int(size[0])


def quarters(dtype, *shape):
    """Sums of their products are exact in float32, in any order."""
    return (np.random.default_rng(shape).integers(-4, 5, shape) / 4).astype(dtype)


def matmul(module, a, b, bias):
    (m, k), (n,) = a.shape, bias.shape
    out = np.full((m, n), np.nan, a.dtype)
    grid = -(-m // 128), -(-n // 128)
    return out, launch(module.kernel("matmul"), grid, 128, a, b, bias, out, m, n, k, shared=shared_bytes(module))


def assert_rounds(actual, exact):
    """Within float16's rounding, and float32's in the activation."""
    np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=2**-11 + 1e-6, atol=1e-6)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (131, 136, 72), (256, 128, 256), (37, 264, 200)])
@pytest.mark.sampled
def test_float16_gemm_with_bias_and_gelu(m, n, k):
    a, b, bias = quarters(np.float16, m, k), quarters(np.float16, k, n), quarters(np.float16, n)
    out, _ = matmul(module_of(half_gemm_ptx()), a, b, bias)
    x = a.astype(np.float64) @ b.astype(np.float64) + bias
    assert_rounds(out, x * (1 + erf(x / math.sqrt(2))) / 2)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 16, 24), (130, 144, 328)])
@pytest.mark.sampled
def test_bfloat16_gemm_with_shallow_mma_is_exact(m, n, k):
    ptx = gemm_ptx(ELEMENT="bfloat16_t", ACTIVATION="ReLu", B_LAYOUT="ColumnMajor", STAGES=4, MMA_DEPTH=8)
    assert "m16n8k8" in ptx
    a, b, bias = (quarters(ml_dtypes.bfloat16, *shape) for shape in ((m, k), (n, k), (n,)))
    out, _ = matmul(module_of(ptx), a, b, bias)
    x = a.astype(np.float32) @ b.astype(np.float32).T + bias.astype(np.float32)
    np.testing.assert_array_equal(out, np.maximum(x, 0).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"), [((2, 9, 11, 24), 3, 1, 1), ((1, 15, 14, 8), 5, 2, 2)]
)
@pytest.mark.sampled
def test_convolution_with_bias_and_silu(size, window, stride, padding):
    module, filters = module_of(ptx_of(kernel_source("cutlass_convolution"), *CUTLASS)), 72
    image, bias = quarters(np.float16, *size), quarters(np.float16, filters)
    weights = quarters(np.float16, filters, window, window, size[3])
    padded = np.pad(image.astype(np.float64), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (window, window), (1, 2))[:, ::stride, ::stride]
    x = np.einsum("npqcrs,krsc->npqk", windows, weights.astype(np.float64)) + bias
    out = np.full(x.shape, np.nan, np.float16)
    grid = -(-math.prod(x.shape[:3]) // 128), -(-filters // 64)
    arguments = image, weights, bias, out, *size, filters, window, stride, padding
    launch(module.kernel("convolve"), grid, 128, *arguments, shared=shared_bytes(module))
    assert_rounds(out, x / (1 + np.exp(-x)))


def test_its_accesses_are_coalesced_and_free_of_conflicts():
    a, b, bias = quarters(np.float16, 128, 256), quarters(np.float16, 256, 128), quarters(np.float16, 128)
    _, counts = matmul(module_of(half_gemm_ptx()), a, b, bias)
    # Each warp's access moves 512 bytes: of the factors, of the result, and of the bias for each piece of the result.
    assert counts.global_accesses == (a.nbytes + b.nbytes + 2 * 128 * 128 * 2) // 512
    assert counts.shared_accesses > counts.global_accesses
    assert (counts.uncoalesced_accesses, counts.bank_conflicts) == (0, 0)


@pytest.mark.parametrize(
    ("pattern", "replacement", "kind"),
    [
        (r"cp\.async\.wait_group 1", "cp.async.wait_group 2", FaultKind.ASYNC_COPY),
        (r"cp\.async\.commit_group;", "", FaultKind.ASYNC_COPY),
        (r"bar\.sync\s+0;", "", FaultKind.RACE),
    ],
)
def test_a_damaged_pipeline_is_caught(pattern, replacement, kind):
    damaged, changes = re.subn(pattern, replacement, half_gemm_ptx())
    assert changes
    with pytest.raises(SimulatorFault) as caught:
        matmul(
            Module(damaged), quarters(np.float16, 128, 256), quarters(np.float16, 256, 128), quarters(np.float16, 128)
        )
    assert caught.value.kind == kind
