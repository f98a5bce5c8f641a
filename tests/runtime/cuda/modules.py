"""What the tests of the CUDA runtime run. There are few modules, as each kernel takes NVRTC a moment."""

import numpy as np

from tests.harness import function_text, random

W = random(24, 10)

CHAIN = function_text(
    "h = R.nn.softmax(x @ w)\nreturn h, R.cumsum(h, 1)", {"x": (("n", 24), "float32"), "w": W}, num_input=1
)
DOUBLE = function_text("x + x", {"x": (("n", "m"), "float32")})
TAKE = function_text(
    "R.cumsum(R.take(table, R.cumsum(steps), axis=0), 1)",
    {"steps": (("n",), "int64"), "table": (("m", 10), "float32")},
)


def chain(x, w=W):
    raised = np.exp(x.astype("f8") @ w)
    h = raised / raised.sum(1, keepdims=True)
    return np.stack([h, h.cumsum(1)]).astype("f4")


def mesh(*shape, **placements):
    return {"meshes": [{"shape": list(shape)}], "placements": placements}
