"""Weights that are decoded on their way into a product."""

import tracemalloc

import numpy as np
import pytest

from tests.harness import assert_close, build, on_every_target, on_the_cpu_only, random

K, N, GROUP = 1152, 200, 32


def nibbles(shift_shape):
    return (
        f'R.bitwise_and(R.right_shift(R.expand_dims(codes, -1), R.const({shift_shape}, "uint8")), R.const(15, "uint8"))'
    )


def unpacked(codes):
    return np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1).astype("f8")


FORMS = {
    "int8 per channel": (
        'x @ (R.astype(codes, "float32") * scales)',
        {"codes": ((K, N), "int8"), "scales": ((N,), "float32")},
        lambda codes, scales: codes * scales.astype("f8"),
    ),
    "int8 per group with zero points, transposed": (
        f'grouped = R.astype(R.reshape(codes, ({N}, -1, {GROUP})), "float32") - R.astype(zeros, "float32")\n'
        f"return R.linear(x, R.reshape(grouped * scales, ({N}, {K})))",
        {"codes": ((N, K), "uint8"), "scales": ((N, K // GROUP, 1), "float32"), "zeros": ((N, K // GROUP, 1), "uint8")},
        lambda codes, scales, zeros: ((codes.reshape(N, -1, GROUP) - zeros.astype("f8")) * scales).reshape(N, K).T,
    ),
    "int4 packed along the depth": (
        f'grouped = R.astype(R.reshape({nibbles([0, 4])}, ({N}, -1, {GROUP})), "float32") - R.const(8.0)\n'
        f"return R.linear(x, R.reshape(grouped * scales, ({N}, {K})))",
        {"codes": ((N, K // 2), "uint8"), "scales": ((N, K // GROUP, 1), "float32")},
        lambda codes, scales: ((unpacked(codes).reshape(N, -1, GROUP) - 8) * scales).reshape(N, K).T,
    ),
    "int4 packed along the columns": (
        f'x @ (R.astype(R.reshape({nibbles([0, 4])}, ({K}, {N})), "float32") * R.repeat(scales, {GROUP}, 0))',
        {"codes": ((K, N // 2), "uint8"), "scales": ((K // GROUP, N), "float32")},
        lambda codes, scales: unpacked(codes) * np.repeat(scales, GROUP, 0),
    ),
}


@on_the_cpu_only
@on_every_target
@pytest.mark.parametrize(("rows", "schedule"), [("n", "matmul"), (1, "gemv")])
@pytest.mark.parametrize("form", FORMS)
def test_the_decoded_weight_never_exists(form, rows, schedule, target):
    body, types, decode = FORMS[form]
    generator = np.random.default_rng(0)
    weights = {
        name: random(*shape) if dtype == "float32" else generator.integers(0, 256, shape).astype(dtype)
        for name, (shape, dtype) in types.items()
    }
    compiled = build(body, {"x": ((rows, K), "float32")} | types, num_input=1, target=target)
    assert (compiled.schedules, compiled.info.workspace_bytes) == ([schedule], 0)

    tracemalloc.start()
    bound = compiled.function.bind(**weights)
    most_held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # What is over the encoded size is the padding of the last panel, and Python's own objects.
    assert most_held < 1.15 * sum(each.nbytes for each in weights.values()) + 30_000

    x = random(1 if rows == 1 else 13, K)
    assert_close(bound(x), x @ decode(**weights), "float32")
