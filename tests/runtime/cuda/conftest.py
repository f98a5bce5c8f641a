import ctypes
import functools
import importlib.util
import json
import os

import pytest

import shardforge
from tests.harness import compile_verified
from tests.runtime.cuda.stand_in import Cuda, Nccl

NEEDS_PYCUDA = pytest.mark.skipif(not importlib.util.find_spec("pycuda"), reason="PyCUDA is not installed")

_LIBRARIES = []
"""A process can have only one library of each name, and keeps it."""


@functools.cache
def _compiled(source, mesh_text, target):
    return compile_verified(source, mesh_text and json.loads(mesh_text), target)


def compiled(source, mesh=None, target="cuda:sm_80"):
    return _compiled(source, mesh and json.dumps(mesh), target)


@pytest.fixture
def cuda(tmp_path_factory):
    """The stand-in driver. The test must leave no context current, and break none of its rules."""
    if not _LIBRARIES:
        for name in ("libcuda.so.1", "libnccl.so.2"):
            if _is_loaded(name):
                pytest.skip(f"this process has loaded the real {name}")
        folder = tmp_path_factory.mktemp("stand-ins")
        _LIBRARIES.extend([driver := Cuda(folder), Nccl(folder, driver)])
    driver = _LIBRARIES[0]
    for log in (driver.calls, driver.launches, driver.loaded_images):
        log.clear()
    yield driver
    violations = [violation for library in _LIBRARIES for violation in library.violations]
    for library in _LIBRARIES:
        library.violations.clear()
    assert not violations, "\n".join(violations)
    assert not driver.stack


@pytest.fixture(
    params=[
        "simulator",
        "cuda",
        pytest.param("pycuda", marks=NEEDS_PYCUDA),
        pytest.param("real cuda", marks=pytest.mark.gpu),
        pytest.param("real pycuda", marks=[pytest.mark.gpu, NEEDS_PYCUDA]),
    ]
)
def load(request):
    """Compiles and loads a module, under each driver in turn."""
    driver, is_real = request.param.removeprefix("real "), request.param.startswith("real")
    stand_in = None if is_real or driver == "simulator" else request.getfixturevalue("cuda")
    if is_real:
        request.getfixturevalue("gpus")

    def load(source, mesh=None, target="cuda" if is_real else "cuda:sm_80", **settings):
        artifact = compiled(source, mesh, target)
        ranks = max(len(function.devices) for function in artifact.info.functions.values())
        if is_real and ranks > request.getfixturevalue("gpus"):
            pytest.skip(f"it needs {ranks} GPUs")
        if stand_in:
            stand_in.learn(artifact)
        return shardforge.load(artifact, driver=driver, **settings)

    return load


@pytest.fixture
def gpus():
    """How many real ones there are. Without any, the test fails."""
    if _LIBRARIES:
        pytest.skip("this process has loaded the stand-in driver: run only -m gpu")
    from shardforge.runtime.cuda import bindings, hardware

    hardware.start_driver()
    return bindings.Bindings().count()


def _is_loaded(name):
    try:
        return bool(ctypes.CDLL(name, os.RTLD_NOLOAD))
    except OSError:
        return False
