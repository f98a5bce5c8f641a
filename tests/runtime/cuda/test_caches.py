"""The CPU's own tests of caches, on GPUs; and what differs there."""

import numpy as np
import pytest

import shardforge
from tests.harness import assert_close, function_text, random
from tests.runtime import test_caches as shared
from tests.runtime.test_caches import APPEND, CREATE, MESH, MODULE, VIEW

test_rows_persist = shared.test_rows_persist_between_calls_until_a_reset
test_a_function_may_create_caches = shared.test_a_function_may_create_the_caches_of_another
test_a_mismatch_changes_nothing = shared.test_a_mismatch_is_named_and_leaves_the_caches_as_they_were


@pytest.fixture(params=[None, MESH], ids=["one", "three"])
def program(load, request):
    return load(MODULE, request.param)


def test_one_cache_may_be_two_arguments(program):
    cache, x = shardforge.KVCache(), random(30, 6)
    rows, _, _ = program["step"](x, (cache, cache), (60,))
    assert_close(rows, np.concatenate([x, -x]))


def test_a_fault_in_a_kernel_undoes_the_appends_around_it(load):
    source = f"""
        @R.function(pure=False)
        def main(x: R.Tensor((100, 6), "float32"), i: R.Tensor((2,), "int64"), cache: R.Any, total: R.Shape(["m"])):
            m = T.int64()
            R.call_packed({APPEND}, cache, x, ty_args=R.Any)
            R.call_packed({APPEND}, cache, R.take(x, i, axis=0), ty_args=R.Any)
            return R.call_packed({VIEW}, cache, R.shape([m, 6]), ty_args=R.Tensor((m, 6), "float32"))
    """
    cache, x = shardforge.KVCache(), random(100, 6)
    function, added = load(source)["main"], np.concatenate([x, x[[7, 1]]])
    function(x, np.array([7, 1]), cache, (102,))
    for total in (204, 5):  # the second is wrong too, but is found later
        with pytest.raises(ValueError, match="out of range"):
            function(-x, np.array([100, 1]), cache, (total,))
    assert len(cache) == 102
    assert_close(load(source)["main"](x, np.array([7, 1]), cache, (204,)), np.tile(added, (2, 1)))


def test_a_cache_may_grow_by_a_view_of_itself(load):
    body = f"""
        cache = R.call_packed({CREATE}, x, R.shape([1, 500]), -1, ty_args=R.Any)
        before = R.call_packed({VIEW}, cache, R.shape([2, 500]), ty_args=R.Tensor((2, 500), "float32"))
        R.call_packed({APPEND}, cache, before, ty_args=R.Any)
        R.call_packed({APPEND}, cache, before, ty_args=R.Any)
        after = R.call_packed({VIEW}, cache, R.shape([6, 500]), ty_args=R.Tensor((6, 500), "float32"))
        return R.cumsum(before, 0) + R.sum(after, axis=0)
    """
    function = load(function_text(body, {"x": random(2, 500)}))["main"]
    for seed in range(3):
        assert_close(function(x := random(2, 500, seed=seed)), x.cumsum(0) + 3 * x.sum(0))


def test_rows_on_other_devices_are_refused(load):
    on_cpu, on_gpu = shardforge.load(shardforge.compile(MODULE))["integers"], load(MODULE)["integers"]
    for first, second in ((on_cpu, on_gpu), (on_gpu, on_cpu)):
        cache = first(x := random(1, 6, dtype="int32"), shardforge.KVCache())
        with pytest.raises(ValueError, match="cache holds rows that were stored on other devices; reset it"):
            second(x, cache)
        cache.reset()
        assert len(second(x, cache)) == 1
