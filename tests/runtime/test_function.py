import gc
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shardforge
from tests.harness import Compiled, assert_close, build, on_the_cpu_only, random

TYPES = {"x": (("n", "k"), "float32"), "w": (("k", 300), "float32"), "b": ((300,), "float32")}
X, W, B = random(200, 90), random(90, 300), random(300)
Y = X @ W + B


@pytest.fixture(
    scope="module", params=[None, {"meshes": [{"shape": [2]}], "placements": {"w": "S[0]"}}], ids=["whole", "sharded"]
)
def compiled(request):
    return build("x @ w + b", TYPES, num_input=1, mesh=request.param, threads=4)


@pytest.fixture
def function(compiled):
    return compiled.function


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_arguments_come_by_position_or_name_and_in_any_layout(function):
    assert_close(function(X, b=B, w=np.asfortranarray(W)), Y)
    assert_close(function(np.repeat(X, 2, 1)[:, ::2], OnlyDLPack(W), B), Y)


def test_any_parameters_can_be_bound_in_any_order(function):
    assert_close(function.bind(w=W, b=B)(X), Y)
    assert_close(function.bind(w=W)(X, B), Y)
    assert_close(function.bind(x=X).bind(b=B)(W), Y)
    assert_close(function.bind(b=B).bind(w=W).bind(x=X)(), Y)


def test_binding_takes_a_copy(function):
    w, b = W.copy(), B.copy()
    bound = function.bind(w=w, b=b)
    w[...], b[...] = 0, 0
    assert_close(bound(X), Y)


def test_a_later_call_never_overwrites_a_result_or_a_view_of_one(function):
    whole, view = function(X, W, B), function(X, W, B)[5:7].T
    for _ in range(12):
        function(-X, W, B)
    assert_close(whole, Y)
    assert_close(view, Y[5:7].T)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(X, W), TypeError, "got no b"),
        (lambda f: f(X, W, B, B), TypeError, "takes 3 arguments"),
        (lambda f: f(X, W, B, x=X), TypeError, "got x twice"),
        (lambda f: f.bind(q=X), TypeError, "no open parameter 'q'"),
        (lambda f: f(X.astype("f8"), W, B), TypeError, "x must have dtype float32, not float64"),
        (lambda f: f(X.astype(">f4"), W, B), TypeError, "x must have dtype float32, not >f4"),
        (lambda f: f(X.tolist(), W, B), TypeError, "x must be a float32 array .* not list"),
        (lambda f: f(X[0], W, B), ValueError, r"x must have shape \(n, k\), not \(90,\)"),
        (lambda f: f(X, W[1:], B), ValueError, r"w must have shape \(k, 300\), not \(89, 300\); k is 90, from x"),
        (lambda f: f.bind(w=W, b=B)(X[:, 1:]), ValueError, "k is 90, from w"),
        (lambda f: f.per_device([(X, W, B)] * 3), ValueError, "arguments for 3"),
    ],
)
def test_a_bad_argument_is_named(function, call, error, message):
    with pytest.raises(error, match=message):
        call(function)


def test_many_threads_call_at_once(function):
    bound = function.bind(w=W, b=B)
    with ThreadPoolExecutor(6) as pool:
        for rows, got in enumerate(pool.map(lambda rows: bound(X[:rows]), range(200))):
            assert_close(got, Y[:rows])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_call(function):
    function(X, W, B)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_close(function(X, W, B), Y))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@on_the_cpu_only
@pytest.mark.sampled
def test_threads_end_with_the_program(compiled):
    def threads():
        gc.collect()
        return {path.name for path in Path(f"/proc/{os.getpid()}/task").iterdir()}

    before = threads()
    function = shardforge.load(compiled.artifact, threads=4)["main"]
    function(X, W, B)
    started = threads() - before
    del function
    assert len(started) == 3
    assert threads().isdisjoint(started)


def test_sizes_that_would_overflow_are_refused():
    source = """
    @R.function
    def main(x: R.Tensor((1,), "float32"), sizes: R.Shape(["n", "m"])):
        return R.sum(R.broadcast_to(x, sizes))
    """
    with pytest.raises(ValueError, match=r"a tensor of m \* n elements is too large"):
        Compiled(source)(np.ones(1, "f4"), (2**32, 2**32))


def test_running_out_of_memory_is_an_error_and_no_more():
    source = "s = R.exp(x + R.permute_dims(x))\nreturn R.sum(R.sum(s, 0)) + R.max(s)"
    compiled = build(source, {"x": (("n", 1), "float32")})
    with pytest.raises(MemoryError):
        compiled(np.zeros((2**24, 1), "f4"))
    assert compiled(np.zeros((2, 1), "f4")) == 5
