"""Ops whose meaning, or whose way to say it, depends on the opset."""

import numpy as np
import pytest

from tests.compiler.frontend.onnx.models import ints, refusals
from tests.compiler.frontend.onnx.single_nodes import Sized, Weight, check_node, one_node
from tests.harness import random

X = random(2, 6, 5)


def check(op, opset, others, *expected, x=X, **attributes):
    check_node("shardforge", op, [Sized(x, ("n",)), *others], *expected, opset=opset, domain="", **attributes)


@pytest.mark.parametrize(
    ("opset", "attributes", "axes"), [(11, {}, (1, 2)), (12, {"axis": 0}, (0, 1, 2)), (13, {}, 2), (13, {"axis": 1}, 1)]
)
def test_a_row_is_all_later_axes_before_opset_13(opset, attributes, axes):
    probabilities = np.exp(X) / np.exp(X).sum(axes, keepdims=True)
    check("Softmax", opset, [], probabilities, **attributes)
    check("LogSoftmax", opset, [], np.log(probabilities), **attributes)
    check("Hardmax", opset, [], (X.max(axes, keepdims=True) == X).astype("float32"), **attributes)


def test_axes_move_from_an_attribute_to_an_input():
    check("ReduceSum", 11, [], X.sum((0, 2)), axes=[0, -1], keepdims=0)
    check("ReduceSum", 13, [Weight(ints(0, -1))], X.sum((0, 2)), keepdims=0)
    check("ReduceMean", 17, [], X.mean(1, keepdims=True), axes=[1])
    check("ReduceMean", 18, [ints(1)], X.mean(1, keepdims=True))
    check("ReduceL1", 18, [], np.abs(X), noop_with_empty_axes=1)
    check("Unsqueeze", 11, [], X[:, None], axes=[1])
    check("Split", 11, [], X[:, :2], X[:, 2:], axis=1, split=[2, 4])
    assert "no attribute axes" in refusals(one_node("ReduceSum", [X], opset=13, domain="", axes=[0]))[0][1]


def test_group_norm_has_parameters_for_each_group_before_opset_21():
    groups = X.reshape(2, 3, 10)
    unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    for opset, count in ((18, 3), (21, 6)):
        scale, bias = random(count), random(count, seed=1)
        want = (unit.reshape(2, count, -1) * scale[:, None] + bias[:, None]).reshape(X.shape)
        check("GroupNormalization", opset, [scale, bias], want, num_groups=3)


def test_the_default_axis_of_a_transform_changes_in_opset_20():
    for opset, axis in ((17, 1), (20, 2)):
        spectrum = np.fft.fft(X.astype("f8"), axis=axis)
        check("DFT", opset, [], np.stack([spectrum.real, spectrum.imag], -1), x=X[..., None])


def test_resize_takes_empty_tensors_for_what_is_left_out_in_opset_11():
    empty = Weight(np.zeros(0, "float32"))
    check("Resize", 11, [empty, empty, Weight(ints(2, 12, 5))], X.repeat(2, 1))
    check("Resize", 11, [empty, Weight(np.float32([1, 1, 3]))], X.repeat(3, 2))
    halves = Weight(np.float32([1, 0.5, 1]))
    check("Resize", 11, [empty, halves], X[:, 1::2], coordinate_transformation_mode="tf_half_pixel_for_nn")


def test_dropout_is_the_identity_in_every_opset():
    check("Dropout", 11, [], X, np.ones(X.shape, bool), ratio=0.9)
    check("Dropout", 13, [np.float32(0.9), Weight(np.False_)], X)
    training = one_node("Dropout", [X, Weight(np.float32(0.5)), Weight(np.True_)], domain="")
    assert "at random" in refusals(training)[0][1]


def test_gemm_takes_any_rank_from_opset_29():
    w = random(5, 3)
    check("Gemm", 29, [w], X @ w)
    assert "two matrices" in refusals(one_node("Gemm", [X, w], domain=""))[0][1]
