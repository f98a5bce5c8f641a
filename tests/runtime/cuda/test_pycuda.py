"""An application that holds a PyCUDA context. PyCUDA builds only where the CUDA toolkit is, so these often skip."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardforge
from tests.harness import assert_close, random
from tests.runtime.cuda.conftest import NEEDS_PYCUDA
from tests.runtime.cuda.modules import CHAIN, W, chain, mesh

pytestmark = [
    NEEDS_PYCUDA,
    pytest.mark.parametrize("load", ["pycuda", pytest.param("real pycuda", marks=pytest.mark.gpu)], indirect=True),
]
_CONTEXTS = []
"""PyCUDA ends a context along with its last reference, and what was made in it must go first."""


@contextlib.contextmanager
def own_context():
    from pycuda import driver

    driver.init()
    _CONTEXTS.append(driver.Device(0).make_context())
    try:
        yield driver
    finally:
        driver.Context.pop()


def test_gpuarrays_go_in_and_come_out(load):
    with own_context() as driver:
        from pycuda import gpuarray

        x = random(5, 24)
        step = load(CHAIN, stream=driver.Stream())["main"].bind(w=gpuarray.to_gpu(W))
        h, _ = step(gpuarray.to_gpu(np.ascontiguousarray(x.T)).T)
        shared = gpuarray.GPUArray(h.shape, h.dtype, gpudata=h.__cuda_array_interface__["data"][0], base=h)
        assert_close(shared.get(), chain(x)[0])
        with ThreadPoolExecutor(1) as threads:
            assert_close(np.stack(threads.submit(step, x).result()), chain(x))


def test_a_mesh_needs_primary_contexts(load):
    with own_context(), pytest.raises(shardforge.DriverError, match="autoprimaryctx"):
        load(CHAIN, mesh(2, w="S[0]"))
