"""MiniLM in int8 against ONNX Runtime.

A value that lies within a rounding error of a tie may get either code, and the layers after it amplify that step. So
each quantiser is compared on its own, with the layers after it reading ONNX Runtime's codes.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import shardforge
from tests.harness import assert_close
from tests.models.test_minilm import SHAPES, downloaded, sentences


def session_of(model):
    """With the kernels whose sums do not saturate."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def compiled(model):
    return shardforge.load(shardforge.compile(model.SerializeToString()))["main"]


@pytest.fixture
def model():
    return onnx.load(downloaded("model_quantized"))


def test_one_artifact_gives_the_embeddings_of_every_shape(model):
    function, session = compiled(model), session_of(model)
    schedules = [kernel.schedule for kernel in function.info.kernels]
    assert (schedules.count("matmul"), schedules.count("attention")) == (36, 6)
    for shape in SHAPES:
        inputs = sentences(*shape)
        weights = inputs["attention_mask"][..., None]
        ours, theirs = ((each * weights).sum(1) for each in (function(**inputs), session.run(None, inputs)[0]))
        # ONNX Runtime, with its optimiser and without, is itself as far apart as 0.995.
        assert (np.vecdot(ours, theirs) > 0.99 * np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)).all()


def test_given_the_same_codes_every_layer_agrees(model):
    names = [node.output[0] for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.UINT8, None) for name in names)
    session, given = session_of(model), {name: f"codes{number}" for number, name in enumerate(names)}
    for node in model.graph.node:
        node.input[:] = [given.get(name, name) for name in node.input]
    for name, codes in zip(given.values(), session.run(names, sentences(1, 1)), strict=True):
        shape = "batch_size", "sequence_length", codes.shape[2]
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.UINT8, shape))
    function = compiled(model)

    for shape in SHAPES:
        expected, *theirs = session.run(None, inputs := sentences(*shape))
        result, *ours = function(**inputs, **dict(zip(given.values(), theirs, strict=True)))
        assert_close(result, expected)
        steps = np.concatenate([abs(a.astype("int16") - b).ravel() for a, b in zip(ours, theirs, strict=True)])
        assert steps.max() <= 1
        assert steps.sum() <= 1 + steps.size // 100_000
