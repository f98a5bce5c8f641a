"""compile, run and inspect, on ONNX models."""

import io
import json
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import shardforge
from tests.cli.test_commands import cli, folder, where
from tests.compiler.codegen.test_artifact import CC, STRICT
from tests.onnx_files import X, affine, model_of, save, take_out

__all__ = ["folder", "where"]


@pytest.fixture
def expected(folder):
    model, expected = affine()
    save(model, Path("m.onnx"), take_out(model, "m.data", "m.data"))
    return expected


def rows(*arguments):
    done = cli("inspect", *arguments)
    assert done.exit_code == 0, done.stderr
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


def test_a_model_compiles_with_a_pinned_shape_and_runs_by_its_names(expected, where):
    assert cli("compile", "m.onnx", "--shape", "input.1=3x40", *where).exit_code == 0
    assert shardforge.Artifact.open("m.zip").info.functions["main"].results[0].shape == [3, 48]
    np.savez("in.npz", **{"input.1": X})
    assert cli("run", "m.zip", "--inputs=in.npz", "--outputs=out.npz").exit_code == 0
    np.testing.assert_array_equal(np.load("out.npz")["out0"], expected)


def test_awkward_names_reach_neither_the_sizes_nor_the_header(expected):
    (artifact := shardforge.compile(Path("m.onnx"))).save("m.zip")
    assert "float32[5, 48]" in cli("run", "m.zip", "--size=batch_size=5").stdout
    zipfile.ZipFile(io.BytesIO(artifact.data)).extract("model.h")
    Path("use.c").write_text('#include "model.h"\nshardforge_main_buffers buffers = {.input_1 = 0, .onnx_Add_0 = 0};\n')
    assert subprocess.run([*CC, *STRICT, "-c", "use.c"]).returncode == 0


def test_a_terminal_gets_a_bar_for_the_transfers(expected, service):
    done = cli("compile", "m.onnx", "--server", service.url, TTY_COMPATIBLE="1", TERM="xterm")
    assert done.exit_code == 0
    for activity in ("sending", "downloading"):
        assert any(activity in frame and "━" in frame for frame in done.stderr.split("\r"))


def test_inspect_lists_the_names_of_a_model_even_without_its_data(expected):
    Path("m.data").unlink()
    assert {
        "2 nodes: 1 MatMul, 1 Add",
        "input.1 float32[batch size, 40] /fc/MatMul",
        "onnx::MatMul_7 float32[40, 48] /fc/MatMul",
        "/fc/product float32[batch size, 48] Add_1",
        "Add_1 Add /fc/product, fc.bias -> onnx::Add_0",
    } <= set(rows("m.onnx"))
    assert [row.split()[0] for row in rows("m.onnx", "--value=*Mul*") if row] == [
        *("initializer", "onnx::MatMul_7"),
        *("node", "/fc/MatMul"),
    ]


def test_inspect_lists_a_model_that_does_not_compile_with_its_branches():
    arm = helper.make_graph([helper.make_node("Odd", ["x"], ["y"], domain="own")], "arm", [], [])
    save(model_of([helper.make_node("If", ["x"], ["z"], then_branch=arm)]), Path("unnamed"))
    outline = json.loads(cli("inspect", "unnamed", "--json").stdout)
    assert [(node["name"], node["op"]) for node in outline["nodes"]] == [("If_0", "If"), ("Odd_0", "own.Odd")]
    assert [(value["name"], value["producer"]) for value in outline["values"]] == [("z", "If_0"), ("y", "Odd_0")]


def test_inspect_names_the_nodes_of_kernels_and_collectives(expected):
    mesh = {"meshes": [{"shape": [2]}], "placements": {"onnx::MatMul_7": "S[0]"}}
    shardforge.compile(Path("m.onnx"), mesh).save("m.zip")
    printed = rows("m.zip")
    assert any(row.startswith("all_reduce (sum) mesh[0] /fc/MatMul ") for row in printed)
    assert any(row.endswith("Add_1") and "elementwise" in row for row in printed)


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("compile cut.onnx", 1, "cut.onnx: error: the ONNX file is truncated"),
        ("compile page.onnx", 1, "page.onnx: error: the module is a web page"),
        ("compile absent.onnx", 2, "cannot read absent.onnx"),
        ("compile m.onnx -o m.data", 2, "is an input"),
        ("inspect cut.onnx", 2, "cut.onnx: the ONNX file is truncated"),
        ("inspect page.onnx", 2, "web page"),
        ("inspect m.onnx --value q*", 2, "no name in the model matches q*"),
        ("inspect m.onnx --size n=1", 2, "does not apply to a model"),
        ("run m.onnx", 2, "shardforge compile m.onnx"),
    ],
)
def test_a_bad_file_gets_a_clear_error(expected, command, status, words):
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:100])
    Path("page.onnx").write_text("<html>")
    done = cli(*command.split())
    assert (done.exit_code, words in done.stderr) == (status, True), done.stderr
