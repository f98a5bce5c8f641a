"""Recurrent layers and Fourier transforms, for any length."""

import numpy as np
import pytest

from tests.compiler.frontend.onnx.models import compiled, ints, model, refusals
from tests.compiler.frontend.onnx.single_nodes import Sized, Weight, assert_gives, loaded, on_both_runtimes, one_node
from tests.harness import assert_close, random

UNITS, FEATURES = 43, 3


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rnn(driven, r, bias, h):
    return [np.tanh(driven + r @ h + bias)]


def gru(driven, r, bias, h, linear_before_reset):
    (xz, xr, xh), (rz, rr, rh), (bz, br, bh) = (np.split(each, 3) for each in (driven, r, bias))
    update, reset = sigmoid(xz + rz @ h + bz), sigmoid(xr + rr @ h + br)
    recalled = reset * (rh @ h + bh) if linear_before_reset else rh @ (reset * h) + bh
    return [(1 - update) * np.tanh(xh + recalled) + update * h]


def lstm(driven, r, bias, h, c, clip=np.inf, input_forget=0):
    i, o, f, g = np.split(np.clip(driven + r @ h + bias, -clip, clip), 4)
    c = (1 - sigmoid(i) if input_forget else sigmoid(f)) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def both_ways(cell, x, w, r, bias, lengths, initial, **attributes):
    y, last = np.zeros((len(x), *initial[0].shape)), [each.astype("f8") for each in initial]
    for way, row in np.ndindex(2, len(lengths)):
        first, second = np.split(bias[way], 2)
        for time in range(lengths[row])[:: -1 if way else 1]:
            before = (each[way, row] for each in last)
            for state, new in zip(
                last, cell(w[way] @ x[time, row] + first, r[way], second, *before, **attributes), strict=True
            ):
                state[way, row] = new
            y[time, way, row] = last[0][way, row]
    return y, *last


@on_both_runtimes
@pytest.mark.parametrize(
    ("cell", "gates", "attributes"),
    [
        (rnn, 1, {}),
        (gru, 3, {"linear_before_reset": 0}),
        (gru, 3, {"linear_before_reset": 1}),
        (lstm, 4, {}),
        (lstm, 4, {"clip": 0.5, "input_forget": 1}),
    ],
)
@pytest.mark.sampled
def test_padded_sequences_in_both_directions(runtime, cell, gates, attributes):
    weights = [
        random(2, *shape) / 6 for shape in ((gates * UNITS, FEATURES), (gates * UNITS, UNITS), (2 * gates * UNITS,))
    ]
    function = None
    for steps, lengths in ((6, np.int32([6, 1, 4])), (1, np.int32([1]))):
        x = random(steps, len(lengths), FEATURES)
        initial = [random(2, len(lengths), UNITS, seed=seed) for seed in range(1 + (cell is lstm))]
        inputs = [Sized(x, ("t", "n")), *map(Weight, weights), Sized(lengths, ("n",))]
        inputs += (Sized(each, (None, "n")) for each in initial)
        settings = {"domain": "", "direction": "bidirectional", "hidden_size": UNITS, **attributes}
        function = function or loaded(runtime, one_node(cell.__name__.upper(), inputs, 1 + len(initial), **settings))
        assert_gives(function, inputs, *both_ways(cell, x, *weights, lengths, initial, **attributes))


def test_a_recurrence_checks_its_lengths_its_shapes_and_its_activations():
    x, w, r = random(4, 1, FEATURES), random(1, UNITS, FEATURES), random(1, UNITS, UNITS)
    function = compiled(one_node("RNN", [x, w, r, None, np.int32([1])], domain=""))
    for length in (-1, 5):
        with pytest.raises(ValueError, match="length of a sequence is out of range"):
            function(x, w, r, np.int32([length]))
    assert "W must have the shape (1, 172, 3)" in refusals(one_node("LSTM", [x, w, r], domain=""))[0][1]
    assert "activations ['Elu']" in refusals(one_node("RNN", [x, w, r], domain="", activations=["Elu"]))[0][1]


def parts(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1)


@pytest.mark.parametrize("shape", ["n, t", "n, t, 1"])
def test_a_spectrogram(shape):
    text = f"(float[{shape}] x) => (float y) {{ y = STFT(x, step, window) }}"
    stft = compiled(model(text, step=np.int64(5), window=(window := np.hanning(20).astype("float32"))))
    for x in (random(2, 103), random(1, 20)):
        frames = np.lib.stride_tricks.sliding_window_view(x.astype("f8"), 20, axis=1)[:, ::5]
        assert_close(stft(x[..., None] if "1" in shape else x), parts(np.fft.rfft(frames * window)), "float32")
    with pytest.raises(ValueError, match=r"cannot cut|negative size"):
        stft(random(1, 19, 1) if "1" in shape else random(1, 19))


def test_a_real_transform_and_its_inverse_along_any_axis_at_any_length():
    text = """(float[n, m, 1] x, int64 length, int64 axis) => (float y, float z) {
        y = DFT<onesided = 1>(x, length, axis)
        z = DFT<onesided = 1, inverse = 1>(y, length, axis)
    }"""
    function, x = compiled(model(text)), random(7, 6)
    for length, axis in ((7, 0), (4, 0), (9, 1), (1, 1)):
        y, z = function(x[..., None], np.array(length), np.array(axis))
        spectrum = np.fft.rfft(x.astype("f8"), length, axis)
        assert_close(y, parts(spectrum), "float32")
        assert_close(z[..., 0], np.fft.irfft(spectrum, length, axis), "float32")
    with pytest.raises(ValueError, match="cannot be the last"):
        function(x[..., None], np.array(4), np.array(-1))


def test_reversing_sequences_checks_their_lengths():
    reverse = compiled(model("(int64[t, n] x, int64[n] lengths) => (int64 y) { y = ReverseSequence(x, lengths) }"))
    x = np.arange(6).reshape(3, 2)
    assert reverse(x, ints(2, 0)).tolist() == [[2, 1], [0, 3], [4, 5]]
    with pytest.raises(ValueError, match="out of range"):
        reverse(x, ints(4, 0))


@pytest.mark.parametrize("placement", ["S[0]", "S[1]"])
def test_a_sharded_batch_or_time_gives_the_same_recurrence(placement):
    x, w, r = random(5, 4, FEATURES), random(1, 4 * UNITS, FEATURES), random(1, 4 * UNITS, UNITS) / 6
    proto = one_node("LSTM", [x, Weight(w), Weight(r)], domain="", hidden_size=UNITS)
    sharded = compiled(proto, mesh={"meshes": [{"shape": [3]}], "placements": {"in0": placement}})
    assert_close(sharded(x), compiled(proto)(x))
