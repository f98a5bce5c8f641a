"""Small models, written in ONNX's own text format."""

import numpy as np
import onnx
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

from tests.harness import Compiled, assert_close, errors


def model(text, opset=23, **weights):
    """`text` is a graph, and maybe functions, as in `(float[n, 4] x) => (float y) { y = Neg(x) }`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>\nmain '
    proto = parser.parse_model(header + text)
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return proto


def compiled(proto, **settings):
    return Compiled(proto.SerializeToString(), **settings)


def refusals(proto, **settings):
    """The node and the message of each diagnostic."""
    return [(each.node, each.message) for each in errors(proto.SerializeToString(), **settings)]


def reference(proto, *arguments):
    """What ONNX's own evaluator, in NumPy, gives."""
    return ReferenceEvaluator(proto).run(
        None, dict(zip((each.name for each in proto.graph.input), arguments, strict=True))
    )


def check(proto: onnx.ModelProto, *calls, **settings):
    """Compiles once, and compares each call, a tuple of arguments, with the reference."""
    function = compiled(proto, **settings)
    for arguments in calls:
        results = function(*arguments)
        for got, want in zip(
            results if isinstance(results, tuple) else (results,), reference(proto, *arguments), strict=True
        ):
            assert_close(got, want)
    return function


def ints(*values):
    return np.array(values, "int64")
