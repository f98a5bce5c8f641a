"""The operations and bytes that the manifest gives for each launch."""

from shardforge.runtime.sizes import evaluate
from tests.harness import build, on_the_cpu_only, random

pytestmark = on_the_cpu_only


def costs(compiled, *arguments):
    symbols = compiled.function.observe(*arguments)[1].symbols
    return [(evaluate(each.flops, symbols), evaluate(each.bytes, symbols)) for each in compiled.info.kernels]


def test_a_product_with_its_epilogue_at_the_sizes_of_a_call():
    x, w, b = random(5, 7), random(7, 11), random(11)
    compiled = build("R.nn.relu(x @ w + b)", {"x": (("n", 7), "float32"), "w": w, "b": b})
    assert costs(compiled, x, w, b) == [(2 * 5 * 7 * 11 + 2 * 5 * 11, 4 * (5 * 7 + 7 * 11 + 11 + 5 * 11))]


def test_only_the_rows_that_are_taken_count():
    table, rows = random(1000, 16, dtype="float16"), abs(random(3, dtype="int64"))
    assert costs(build("R.take(t, i, axis=0)", {"t": table, "i": rows}), table, rows) == [(0, 2 * 3 * 16 * 2 + 3 * 8)]


def test_attention_counts_both_products_and_each_score_once():
    q = random(1, 20, 3, 16)
    ((flops, moved),) = costs(build("R.nn.attention(q, k, v)", dict.fromkeys("qkv", q)), q, q, q)
    scores = 3 * 20 * 20
    assert scores * (4 * 16 + 4) <= flops <= scores * (4 * 16 + 8)
    assert moved == 4 * q.nbytes


def test_winograd_counts_as_the_direct_convolution():
    x, w = random(1, 64, 28, 28), random(64, 64, 3, 3)
    compiled = build("R.nn.conv2d(x, w, padding=(1, 1))", {"x": x, "w": w}, num_input=1)
    assert "winograd" in compiled.schedules
    assert sum(flops for flops, _ in costs(compiled, x, w)) == 2 * 28 * 28 * w.size
