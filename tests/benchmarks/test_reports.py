"""The tables and the chart that a race leaves in the docs, and the shapes of the sweep."""

from xml.etree import ElementTree

import onnx
import pytest

from benchmarks import recording, tables
from benchmarks.contest import Outcome
from benchmarks.engines import ONNX_RUNTIME, OPENVINO, OURS, PINNED
from benchmarks.random_shapes import FAMILIES, draw

RESULTS = {
    "kernels": [
        Outcome("a win", {OURS: 0.001, ONNX_RUNTIME: 0.009, OPENVINO: 0.008}),
        Outcome("a loss, 8->4", {OURS: 0.2, ONNX_RUNTIME: 0.1}),
    ],
    "models": [
        Outcome("net", {OURS: 0.011, PINNED: 0.01, ONNX_RUNTIME: 0.022}, {OURS: 10**8, ONNX_RUNTIME: 2 * 10**8})
    ],
}


def test_ratios_are_to_the_fastest_peer():
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in tables.report(RESULTS).splitlines()]
    assert ["kernels", "a win", "1.00", "9.00", "8.00", "8.00"] in rows
    assert ["kernels", "a loss, 8->4", "200", "100", "", "0.50"] in rows
    assert ["models", "net", "11.0", "22.0", "", "2.00"] in rows
    assert ["kernels", "2.00", "0.50"] in rows
    assert ["net", "11.0", "10.0", "+10%"] in rows
    assert ["net", "100", "200", "50%"] in rows


def test_recording_replaces_only_what_lies_between_the_markers(tmp_path):
    before, _, rest = recording.PAGE.read_text().partition(recording.START)
    (page := tmp_path / "performance.md").write_text(recording.PAGE.read_text())
    recording.record("the first report", RESULTS, page)
    recording.record("the second report", RESULTS, page)
    text = page.read_text()
    assert text.startswith(before) and text.endswith(rest.partition(recording.END)[2])
    assert "the second report" in text and "the first report" not in text
    assert {"a loss, 8->4", "0.50", "8.00"} <= set(ElementTree.parse(tmp_path / "performance.svg").getroot().itertext())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sweep_draws_valid_models_by_its_seed(family, tmp_path):
    titles = [[draw(family, seed, number).title for number in range(4)] for seed in (0, 0, 1)]
    assert titles[0] == titles[1] != titles[2]
    model = onnx.shape_inference.infer_shapes(onnx.load(draw(family, 0, 0).onnx_file(tmp_path)), strict_mode=True)
    assert all(dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim)
