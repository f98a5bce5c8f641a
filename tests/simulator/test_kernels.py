"""Kernels that are right give the right numbers."""

import numpy as np
import pytest

from tests.simulator.assembly import kernel_of
from tests.simulator.exact_floats import DTYPES
from tests.simulator.nvrtc import kernel_source
from tests.simulator.running import compiled, launch

LANE = np.arange(32, dtype=np.int32)


def feature(name):
    return compiled(kernel_source("features")).kernel(name)


def workload(name):
    return compiled(kernel_source("workloads")).kernel(name)


def test_tiled_matmul():
    a, b = (np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32) for shape in [(128, 48), (48, 192)])
    launch(workload("matmul"), (3, 2), 256, out := np.empty((128, 192), np.float32), a, b, 192, 48)
    np.testing.assert_array_equal(out, a @ b)


def test_softmax():
    x = np.random.default_rng(0).normal(size=(5, 333)).astype(np.float32)
    launch(workload("softmax"), 5, 96, out := np.empty_like(x), x, 333)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=1e-6)


def test_grids_and_blocks_of_three_dimensions():
    launch(feature("coordinates"), (2, 3, 4), (5, 3, 7), out := np.zeros((4, 3, 2, 7, 3, 5, 8), np.uint32))
    indices = np.moveaxis(np.indices(out.shape[:-1]), 0, -1)
    np.testing.assert_array_equal(out[..., [0, 1, 2, 4, 5, 6]], indices)
    np.testing.assert_array_equal(out[..., 7], (indices[..., 3:] @ [15, 5, 1]) % 32)
    assert (out[..., 3] == 32).all()


def test_divergent_loops_and_calls_come_together_again():
    def walk(value):
        parities = []
        while value != 1:
            parities.append(value % 2)
            value = 3 * value + 1 if value % 2 else value // 2
        return len(parities), sum(parities)

    steps, odd, together = np.zeros((3, 40), np.uint32)
    launch(feature("collatz"), 1, 40, steps, odd, together)
    assert [*zip(steps, odd, strict=True)] == [walk(3 * t + 1 if t % 2 else t + 1) for t in range(40)]
    assert together.tolist() == [0xFFFFFFFF] * 32 + [0xFF] * 8


def test_a_switch():
    launch(feature("many_cases"), 1, 32, out := np.zeros(32, np.int32), LANE.copy())
    np.testing.assert_array_equal(out, np.where(LANE < 28, (LANE * 7 + 3) % 32 * (LANE + 2) + LANE, -1))


@pytest.mark.parametrize("width", [8, 32])
def test_shuffles(width):
    launch(feature("shuffles"), 1, 32, out := np.zeros((4, 32), np.int32), width)
    place = LANE % width
    up, down = np.where(place >= 3, LANE - 3, LANE), np.where(place + 3 < width, LANE + 3, LANE)
    np.testing.assert_array_equal(out, [up, down, LANE ^ 5, LANE - place + (37 - LANE) % width])


def test_votes_and_reductions():
    launch(feature("votes"), 1, 32, out := np.zeros((2, 16, 7), np.int32), LANE - 3)
    assert (out[0] == [0xFFF0, 1, 0, 0, sum(range(-3, 13)), -3, -1]).all()
    assert (out[1] == [-(1 << 16), 0, 1, 1, sum(range(13, 29)), 13, 28]).all()
    launch(feature("block_votes"), 1, 70, out := np.zeros((70, 5), np.int32))
    assert (out == [24, 1, 0, 1, 0]).all()


def test_lanes_may_meet_at_two_warp_barriers():
    launch(feature("meet_in_two_arms"), 1, 32, out := 100 * LANE)
    np.testing.assert_array_equal(out, np.where(LANE % 2, 100 * (LANE - 1), 101 * LANE + 1))


def test_a_spinning_warp_gives_way():
    launch(feature("wait_for_a_later_warp"), 1, 64, np.zeros(1, np.int32), out := np.zeros(1, np.int32))
    assert out[0] == 7


def test_atomics():
    integers, others = np.zeros(5, np.int32), [np.zeros(1, dtype) for dtype in ("u8", "f4", "f8", "f2")]
    launch(feature("atomics"), 3, 50, integers, *others)
    assert integers.tolist() == [sum(range(150)), 50, -99, 31, -150 % 7]
    assert [each.item() for each in others] == [150 << 32 | 150, 75, 37.5, 150]


def test_a_copy_reads_only_its_source_size():
    data = np.arange(1, 22, dtype=np.uint8)
    launch(feature("zero_fill"), 1, 4, out := np.full(64, 9, np.uint8), data, len(data))
    np.testing.assert_array_equal(out, np.pad(data, (0, 64 - len(data))))


def test_narrow_loads_extend():
    small, pairs = (LANE * 9 - 128).astype(np.int8), (np.arange(64) * 999 - 30000).astype(np.int16).reshape(32, 2)
    launch(feature("narrow_loads"), 1, 32, out := np.zeros((32, 4), np.int64), small, pairs)
    np.testing.assert_array_equal(out.T, [small, small[::-1].view("u1"), pairs[:, 0], pairs[:, 1].view("u2")])


FRAGMENTS = """.reg .b32 t, at, f<10>; .reg .b64 base, address; mov.u32 t, %tid.x;
ld.param.u64 base, [fragments]; mad.wide.u32 address, t, 40, base;"""


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_mma_has_the_layout_in_the_manual(depth, type):
    a, b, c = (np.random.default_rng(shape).integers(-99, 99, shape) for shape in [(16, 16), (16, 8), (16, 8, 1)])
    group, column, words = LANE[:, None] // 4, LANE[:, None] % 4 * 2, np.zeros((32, 10), np.uint32)
    i = np.arange(8)
    words[:, :4].view(DTYPES[type])[:] = a[group + i // 2 % 2 * 8, column + i % 2 + i // 4 * 8]
    i = np.arange(4)
    words[:, 4:6].view(DTYPES[type])[:] = b[column + i % 2 + i // 2 * 8, group]
    words[:, 6:].view(np.float32)[:] = c[group + i // 2 * 8, column + i % 2, 0]
    factors = "{f0, f1, f2, f3}, {f4, f5}" if depth == 16 else "{f0, f1}, {f4}"
    body = f"""{FRAGMENTS} {"".join(f"ld.global.b32 f{n}, [address+{4 * n}];" for n in range(10))}
    mma.sync.aligned.m16n8k{depth}.row.col.f32.{type}.{type}.f32 {{f6, f7, f8, f9}}, {factors}, {{f6, f7, f8, f9}};
    st.global.v2.b32 [address+24], {{f6, f7}}; st.global.v2.b32 [address+32], {{f8, f9}};"""
    launch(kernel_of(body, ".param .u64 fragments"), 1, 32, words)
    expected = a[:, :depth] @ b[:depth] + c[..., 0]
    np.testing.assert_array_equal(words[:, 6:].view(np.float32), expected[group + i // 2 * 8, column + i % 2])


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_has_the_layout_in_the_manual(count, trans):
    words = np.arange(640, dtype=np.uint16).reshape(32, 20)
    rows = words[::-1, :8].reshape(4, 8, 8).copy()
    body = f""".shared .align 16 .b8 tile[512]; {FRAGMENTS}
    ld.global.v2.b32 {{f0, f1}}, [address]; ld.global.v2.b32 {{f2, f3}}, [address+8];
    mad.lo.s32 at, t, 16, tile; st.shared.v4.b32 [at], {{f0, f1, f2, f3}}; bar.warp.sync -1;
    mad.lo.s32 at, t, -16, tile+496;
    ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {{{", ".join(f"f{n}" for n in range(count))}}}, [at];
    st.global.v2.b32 [address], {{f0, f1}}; st.global.v2.b32 [address+8], {{f2, f3}};"""
    launch(kernel_of(body, ".param .u64 fragments"), 1, 32, words)
    for n, matrix in enumerate(rows[:count]):
        np.testing.assert_array_equal(words[:, 2 * n : 2 * n + 2].reshape(8, 8), matrix.T if trans else matrix)
