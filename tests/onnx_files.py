"""Small ONNX files, for the tests of how models are read, sent and stored."""

import uuid

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

X = np.arange(3 * 40, dtype="f4").reshape(3, 40) % 5
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"


def model_of(nodes=(), inputs=(), outputs=(), initializers=(), **fields):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], **fields)


def affine(columns=48, seed=0):
    """A model with an exporter's awkward names, which no other call gives; and its result for `X`."""
    generator = np.random.default_rng(seed)
    weight, bias = (generator.integers(-9, 9, shape).astype("f4") for shape in [(40, columns), columns])
    model = model_of(
        [
            helper.make_node("MatMul", ["input.1", "onnx::MatMul_7"], ["/fc/product"], "/fc/MatMul"),
            helper.make_node("Add", ["/fc/product", "fc.bias"], ["onnx::Add_0"]),
        ],
        [helper.make_tensor_value_info("input.1", TensorProto.FLOAT, ["batch size", 40])],
        [helper.make_tensor_value_info("onnx::Add_0", TensorProto.FLOAT, ["batch size", columns])],
        [numpy_helper.from_array(weight, "onnx::MatMul_7"), numpy_helper.from_array(bias, "fc.bias")],
        doc_string=str(uuid.uuid4()),
    )
    return model, X @ weight + bias


def take_out(model, *locations):
    """Moves the initializers' data into files, one location for each. Returns the files' contents."""
    files = {}
    for tensor, location in zip(model.graph.initializer, locations, strict=True):
        before = files.get(location, b"pad")
        files[location] = before + tensor.raw_data
        point_at(tensor, location=location, offset=len(before), length=len(tensor.raw_data))
    return files


def point_at(tensor, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.extend(onnx.StringStringEntryProto(key=key, value=str(each)) for key, each in entries.items())
    return tensor


def save(model, path, files=None):
    for each, content in {path.name: model.SerializeToString(), **(files or {})}.items():
        (path.parent / each).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / each).write_bytes(content)
    return path
