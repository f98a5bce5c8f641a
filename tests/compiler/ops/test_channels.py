"""Ops with a parameter for each channel: norms, prelu and quantisation."""

import numpy as np
import pytest

from tests.compiler.ops.tables import agree, on_three_devices, wide
from tests.harness import random


def standardised(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def norms(x, gamma, beta, mean, var):
    dtype, x = x.dtype, wide(x)
    g, b, m, v = (wide(each)[:, None, None] for each in (gamma, beta, mean, var))
    grouped = standardised(x.reshape(len(x), 3, -1), 2, 0.1).reshape(x.shape)
    others = (0, 2, 3)
    cases = {
        "R.nn.group_norm(x, gamma, beta, 3, 1, [2, 3], 0.1)": grouped * g + b,
        "R.nn.group_norm(x, gamma, beta, 3, -3, [-1, 2], 0.1, center=False)": grouped * g,
        "R.nn.group_norm(R.permute_dims(x, [0, 2, 3, 1]), gamma, beta, 3, 3, [1, 2], 0.1, scale=False)": (
            grouped + b
        ).transpose(0, 2, 3, 1),
        "R.nn.instance_norm(x, gamma, beta, 1, [2, 3])": standardised(x, (2, 3)) * g + b,
        "R.nn.batch_norm(x, gamma, beta, mean, var, 1, 0.2, training=False)[0]": (x - m) / np.sqrt(v + 0.2) * g + b,
        "R.nn.batch_norm(x, gamma, beta, mean, var, 1, training=False)[2]": var,
        "R.nn.batch_norm(x, gamma, beta, mean, var, 1, center=False)[0]": standardised(x, others) * g,
        "R.nn.batch_norm(x, gamma, beta, mean, var, 1, momentum=0.25)[1]": 0.75 * wide(mean) + x.mean(others) / 4,
        "R.nn.batch_norm(x, gamma, beta, mean, var, 1, momentum=0.25)[2]": 0.75 * wide(var) + x.var(others) / 4,
        "R.nn.prelu(x, gamma)": np.where(x > 0, x, x * g),
        "R.collapse_sum_to(x, (6, 1, 1))": x.sum(others)[:, None, None],
        "R.collapse_sum_like(x, R.sum(x, 2, keepdims=True))": x.sum(2, keepdims=True),
    }
    return {text: value.astype(dtype) for text, value in cases.items()}


def norm_arrays(batch, *sizes, dtype="float32"):
    vectors = {name: random(6, dtype=dtype, seed=seed) for seed, name in enumerate(["gamma", "beta", "mean", "var"])}
    return {"x": random(batch, 6, *sizes, dtype=dtype)} | vectors | {"var": abs(vectors["var"])}


def test_norms_of_any_size():
    agree(norms, norm_arrays(2, 5, 7), norm_arrays(1, 1, 41), symbolic={"x": ("n", 6, "h", "w")})


def test_norms_in_float16():
    agree(norms, norm_arrays(2, 5, 7, dtype="float16"))


@pytest.mark.parametrize("dim", [0, 1, 3])
def test_norms_on_a_mesh(dim):
    agree(norms, norm_arrays(4, 2, 5), mesh=on_three_devices(x=dim))


def test_quantisation():
    def cases(x, codes, scale, zero):
        def codes_of(values, dtype):
            return values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

        steps, zeros = scale[:, None], zero[:, None]
        return {
            "R.quantize(x, scale, zero, axis=0)": codes_of(np.rint(x / steps) + zeros, "int8"),
            "R.quantize(x, R.const(0.5), R.const(128, 'uint8'), out_dtype='uint8')": codes_of(
                np.rint(x * 2) + 128, "u1"
            ),
            "R.dequantize(codes, scale, zero, axis=-2)": ((wide(codes) - zeros) * steps).astype("f4"),
            "R.dequantize(codes, R.const(999.0), R.const(-9, 'int8'), out_dtype='float16')": (
                ((wide(codes) + 9) * 999).clip(-65504, 65504).astype("f2")
            ),
            "R.dequantize(R.const([2**30 + 1], 'int32'), R.const(2.0), R.const(2**30, 'int32'))": np.array([2], "f4"),
        }

    arrays = {"x": np.arange(-150, 150, dtype="f4").reshape(3, 100) * 0.75, "codes": random(3, 37, dtype="int8") * 14}
    agree(cases, arrays | {"scale": np.array([0.5, 1.5, 0.01], "f4"), "zero": np.array([3, -128, 127], "int8")})
