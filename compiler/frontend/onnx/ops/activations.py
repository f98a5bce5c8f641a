"""Activation functions."""

from typing import Literal

from compiler.frontend.onnx.node import Node
from compiler.frontend.onnx.registry import converts
from compiler.ops import activations
from compiler.ops.tensor import Tensor


@converts("Gelu")
def _gelu(node: Node, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return activations.gelu(x) if approximate == "none" else activations.gelu_tanh(x)
