"""Modules to send to the service. Each call gives new text, so no test meets another's cache entry."""

import uuid

HEADER = """\
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(("n", 4), "float32"), w: R.Tensor((4, 6), "float32")):
"""
BROKEN_LINE = 5


def fresh(body="        y = R.matmul(x, w)\n        return y\n"):
    return f"{HEADER}{body}# {uuid.uuid4()}\n"


def broken():
    return fresh("        y = R.matmull(x, w)\n        return y\n")


def slow(layers=40):
    """Takes long enough to compile that a test can act while it does. Every kernel differs."""
    lines = ["y0 = R.matmul(x, w)"]
    lines += [f"y{i + 1} = R.nn.softmax(y{i} * R.const({i + 2}.0, 'float32'))" for i in range(layers)]
    return fresh("".join(f"        {line}\n" for line in [*lines, f"return y{layers}"]))


def endless():
    """Takes so long that no test sees it end."""
    return slow(layers=5000)
