"""Models of one node, which ONNX Runtime can run too, so that it vouches for the references of its own ops."""

from dataclasses import dataclass

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.compiler.frontend.onnx.models import compiled
from tests.harness import assert_close

on_both_runtimes = pytest.mark.parametrize("runtime", ["shardforge", "onnxruntime"])


@dataclass(frozen=True)
class Weight:
    array: np.ndarray


@dataclass(frozen=True)
class Sized:
    """An input whose leading sizes have these names, where they are not None."""

    array: np.ndarray
    names: tuple


def one_node(op, inputs, outputs=1, opset=23, domain="com.microsoft", **attributes):
    """An input may be None, an array, a `Sized` or a `Weight`. `outputs` is a count, or a flag for each."""
    names = ["" if each is None else f"in{place}" for place, each in enumerate(inputs)]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"out{place}" if is_wanted else "" for place, is_wanted in enumerate(wanted)]
    graph = helper.make_graph([helper.make_node(op, names, results, domain=domain, **attributes)], "main", [], [])
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in results if name)
    for name, given in zip(names, inputs, strict=True):
        if isinstance(given, Weight):
            graph.initializer.append(numpy_helper.from_array(np.asarray(given.array), name))
        elif given is not None:
            array, symbols = (given.array, given.names) if isinstance(given, Sized) else (np.asarray(given), ())
            shape = [(dim < len(symbols) and symbols[dim]) or size for dim, size in enumerate(array.shape)]
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def arguments(inputs):
    given = (each for each in inputs if each is not None and not isinstance(each, Weight))
    return [np.asarray(each.array if isinstance(each, Sized) else each) for each in given]


def loaded(runtime, proto):
    if runtime == "shardforge":
        return compiled(proto)
    session = pytest.importorskip("onnxruntime").InferenceSession(proto.SerializeToString())
    names = [each.name for each in proto.graph.input]
    return lambda *arrays: tuple(session.run(None, dict(zip(names, arrays, strict=True))))


def assert_gives(function, inputs, *expected, dtype="float32"):
    """Floats are expected to have `dtype`."""
    results = function(*arguments(inputs))
    for got, want in zip(results if isinstance(results, tuple) else (results,), expected, strict=True):
        assert_close(got, want, dtype if want.dtype.kind == "f" else None)


def check_node(runtime, op, inputs, *expected, dtype="float32", **settings):
    function = loaded(runtime, one_node(op, inputs, **{"outputs": len(expected)} | settings))
    assert_gives(function, inputs, *expected, dtype=dtype)
    return function


def codes(*shape, dtype="uint8", seed=0):
    """Over the whole range of the type."""
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, True))
