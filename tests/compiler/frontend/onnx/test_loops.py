"""Loops and sequences, which exist only at compile time."""

import numpy as np
import pytest

from tests.compiler.frontend.onnx.models import compiled, ints, model, refusals
from tests.harness import assert_close, random

POWERS = """(float[n] x, int64 given) => (float y, float all) {{
    y, all = Loop({count}, {start}, x) <body = power (int64 i, bool c, float p) => (bool more, float q, float r) {{
        q = Mul(p, x)
        r = Identity(q)
        more = Less(i, limit)
    }}>
}}"""


def powers(count, start, limit=2):
    return model(POWERS.format(count=count, start=start), five=np.int64(5), yes=np.True_, limit=np.int64(limit))


@pytest.mark.parametrize(("count", "start", "trips"), [("five", '""', 5), ("five", "yes", 3), ('""', "yes", 3)])
def test_a_loop_ends_by_its_count_or_by_its_condition(count, start, trips):
    last, every = compiled(powers(count, start))(x := random(7), np.array(0))
    assert_close(every, np.stack([x ** (2 + trip) for trip in range(trips)]))
    assert_close(last, every[-1])


def test_a_loop_must_be_short_and_of_a_known_length():
    assert "number of trips must be known" in refusals(powers("given", "yes"))[0][1]
    assert "too many times: the limit is 1024" in refusals(powers('""', "yes", limit=10**9))[0][1]


def test_a_fault_in_a_body_is_reported_by_its_node():
    text = POWERS.replace("q = Mul(p, x)", "[inner] q = Det(p)").format(count="five", start='""')
    assert ("inner", "Det: the op is not supported") in refusals(model(text, five=np.int64(5), limit=np.int64(1)))


def test_a_scan_along_any_axis_in_either_direction():
    text = """(float[n] start, float[n, t] x) => (float last, float sums) {
        last, sums = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = add (float s, float item) => (float u, float v) { u = Add(s, item) v = Identity(u) }>
    }"""
    start, x = random(3), random(3, 5)
    last, sums = compiled(model(text), options={"shapes": {"x": [3, 5]}})(start, x)
    assert_close(sums, start[:, None] + x[:, ::-1].cumsum(1)[:, ::-1])
    assert_close(last, sums[:, 0])
    assert "length of the scanned axis must be known" in refusals(model(text))[0][1]


def test_a_sequence_is_split_edited_mapped_and_joined():
    text = """(float[n, 7] x) => (float y, int64 count) {
        parts = SplitToSequence<axis = 1>(x, three)
        last = SequenceAt(parts, back)
        others = SequenceErase(parts)
        turned = SequenceInsert(others, last, back)
        negated = SequenceMap(turned) <body = negate (float a) => (float b) { b = Neg(a) }>
        y = ConcatFromSequence<axis = -1>(negated)
        count = SequenceLength(negated)
    }"""
    y, count = compiled(model(text, three=np.int64(3), back=np.int64(-1)))(x := random(2, 7))
    assert_close(y, -x[:, [0, 1, 2, 6, 3, 4, 5]])
    assert count == 3
    assert "out of range for a sequence of 3" in refusals(model(text, three=np.int64(3), back=np.int64(3)))[0][1]


def test_the_parts_of_a_sequence_may_have_lengths_that_come_at_run_time():
    text = "(float[n] x, int64[2] lengths) => (float y) { s = SplitToSequence(x, lengths) y = SequenceAt(s, one) }"
    function, x = compiled(model(text, one=np.int64(1))), random(5)
    assert_close(function(x, ints(2, 3)), x[2:])
    with pytest.raises(ValueError, match="do not add up"):
        function(x, ints(2, 4))
