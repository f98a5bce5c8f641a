"""Every operator, defined once, as a function from tensors to tensors.

An op checks its operands and says what each element of its result is. Its type, sharding rule, fusion and
schedule all follow from that. The signature is the op's signature in TVMScript, and the annotations say how each
argument is read.
"""

from compiler.ops import activations, attention, elementwise, layout, linalg, normalization, statistics
from compiler.ops.registry import OPS

__all__ = ["OPS", "activations", "attention", "elementwise", "layout", "linalg", "normalization", "statistics"]
