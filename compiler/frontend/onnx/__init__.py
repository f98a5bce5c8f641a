"""Reads ONNX. Each node becomes one operation, whose body is composed of the ops in `compiler.ops`."""

from compiler.frontend.onnx.model import parse

__all__ = ["parse"]
