import functools

import numpy as np
import pytest

from examples import decoder_layer
from examples.decoder_layer import Layer, generate
from tests.harness import Compiled, assert_close

# Five groups of heads are 3 and 2 of them on two devices, and 2, 2 and 1 on three.
UNEVEN = Layer(width=96, heads=15, kv_heads=5, head_size=16, hidden=203)
# The last of three devices has no head at all.
FEW_HEADS = Layer(width=37, heads=4, kv_heads=2, head_size=6, hidden=50)


@functools.cache
def compiled(layer, devices):
    return Compiled(layer.source(), mesh=str(devices))


def test_the_default_sizes_are_those_of_the_module():
    assert Layer().source() == decoder_layer.MODULE.read_text(encoding="utf-8")


@pytest.mark.parametrize(("layer", "devices"), [(Layer(), 2), (UNEVEN, 2), (UNEVEN, 3), (FEW_HEADS, 3)])
@pytest.mark.sampled
def test_there_is_an_all_reduce_after_each_output_projection_and_no_other_collective(layer, devices):
    lines = layer.source().splitlines()
    first, second = compiled(layer, devices).info.collectives
    assert (first.kind, second.kind) == ("all_reduce", "all_reduce")
    assert "o_proj" in lines[first.line - 1]
    assert "down_proj" in lines[second.line - 1]


def test_one_device_needs_no_collective():
    assert compiled(UNEVEN, 1).collectives == []


@pytest.mark.parametrize(("layer", "devices"), [(Layer(), 2), (UNEVEN, 1), (UNEVEN, 2), (UNEVEN, 3), (FEW_HEADS, 3)])
@pytest.mark.parametrize("lengths", [(19, 1, 1, 1, 1), (1, 1, 70, 3, 1)])
def test_prefill_and_decode_steps_match_numpy(layer, devices, lengths):
    weights, tokens = layer.random_weights(), layer.random_tokens(sum(lengths))
    step = compiled(layer, devices).function.bind(**weights)
    results = generate(step, np.split(tokens, np.cumsum(lengths)[:-1]))
    assert_close(np.concatenate(list(results)), layer.reference(tokens, weights), "float32")


@pytest.mark.parametrize(("devices", "groups", "hidden"), [(2, [2, 2], [344, 344]), (3, [2, 2, 0], [230, 230, 228])])
def test_each_rank_holds_only_its_share_of_the_weights(devices, groups, hidden):
    layer = Layer()
    function = compiled(layer, devices).function
    shards = function.bind(**layer.random_weights())._bound.shards
    rows_of_a_group = 2 * (layer.heads // layer.kv_heads + 1) * layer.head_size
    for rank, memory in enumerate(function.info.memory):
        share = 4 * layer.width * (groups[rank] * rows_of_a_group + 3 * hidden[rank] + 2)
        assert sum(allocation(parts[rank]).nbytes for parts in shards.values()) == pytest.approx(memory.weights, 0.01)
        # Packing pads each matrix to whole tiles.
        assert share <= memory.weights <= 1.1 * share


def allocation(array):
    """A view keeps all of its base alive."""
    return allocation(array.base) if isinstance(array.base, np.ndarray) else array


def test_the_example_runs(capsys):
    decoder_layer.main()
    assert capsys.readouterr().out.count("match NumPy") == 3
