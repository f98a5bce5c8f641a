"""Random loops mean what Python means by the same text, whether they are raised or run as written."""

import types

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.frontend.tir.kernels import module_text, private
from tests.harness import Compiled, random

SIZE = 6
SHAPES = {"A": (SIZE, SIZE), "B": (SIZE, SIZE), "C": (SIZE,), "D": (SIZE,)}
RANGES = [f"{SIZE}"] * 4 + ["2", "3", "1", "0", f"1, {SIZE}", f"{SIZE - 1}, -1, -1", f"0, {SIZE}, 2"]
PYTHON = types.SimpleNamespace(max=max, min=min, Select=lambda holds, first, second: first if holds else second)


class Writer:
    """Every index is in range, and every element holds a value from the start."""

    def __init__(self, chance):
        self.pick = chance.choice
        self.names = 0

    def index(self, loops):
        i, j = self.pick(loops or ["0"]), self.pick(loops or ["1"])
        return self.pick([i] * 12 + ["2", f"{SIZE - 1} - {i}", f"({i} + 1) % {SIZE}", f"({i} * 3 + {j}) % {SIZE}"])

    def element(self, loops):
        name = self.pick(list(SHAPES))
        if len(loops) >= len(SHAPES[name]) and self.pick([True, True, False]):
            return f"{name}[{', '.join(loops[: len(SHAPES[name])])}]"
        return f"{name}[{', '.join(self.index(loops) for _ in SHAPES[name])}]"

    def condition(self, loops):
        i, j = self.pick(loops or ["0"]), self.pick(loops or ["1"])
        return self.pick([f"{i} == 0", f"{i} < 4", f"{i} * 2 + {j} < 5", f"{i} >= {j}", f"{self.element(loops)} > 0"])

    def value(self, loops, variables):
        read = f"X[{self.index(loops)}, {self.index(loops)}]"
        choices = [read, read, f"{read} * 2 - 1", self.element(loops), *variables]
        return self.pick([*choices, f"T.Select({self.condition(loops)}, {self.pick(choices)}, {read})"])

    def update(self, loops, variables):
        target, value = self.pick([self.element(loops)] * 2 + variables), self.value(loops, variables)
        forms = ["{t} = {v}", "{t} = {v}", "{t} += {v}", "{t} = T.max({v}, {t})", "{t} -= {v}", "{t} = {v} - {t}"]
        return self.pick(forms).format(t=target, v=value)

    def block(self, loops, variables, depth):
        lines, variables = [], list(variables)
        for _ in range(self.pick([1, 1, 2, 3])):
            self.names += 1
            kind = self.pick(["for"] * (5 - 2 * len(loops)) + ["store", "store", "if", "let"]) if depth else "store"
            if kind == "for":
                lines.append(f"for {(loop := f'i{self.names}')} in range({self.pick(RANGES)}):")
                lines += ["    " + line for line in self.block([*loops, loop], variables, depth - 1)]
            elif kind == "if":
                for opening in [f"if {self.condition(loops)}:", "else:"][: self.pick([1, 2])]:
                    lines += [opening, *("    " + line for line in self.block(loops, variables, depth - 1))]
            elif kind == "let":
                lines.append(f"v{self.names} = {self.value(loops, variables)}")
                variables.append(f"v{self.names}")
            else:
                lines.append(self.update(loops, variables))
        return lines


def check(body):
    arrays = {
        name: random(*shape, dtype="int64", seed=ord(name)) for name, shape in {"X": SHAPES["A"], **SHAPES}.items()
    }
    stated = {name: f'R.Tensor({array.shape}, "int64")' for name, array in arrays.items()}
    caller = f"""
        @R.function
        def main({", ".join(f"{name}: {each}" for name, each in stated.items())}):
            return R.call_tir_inplace(Module.f, (X, A, B, C, D), [1, 2, 3, 4], [{", ".join([*stated.values()][1:])}])
    """
    compiled = Compiled(module_text(private("f", body, **arrays), caller))
    results = compiled(*arrays.values())
    with np.errstate(over="ignore"):
        exec(body, {"T": PYTHON, **arrays})
    for name, result in zip(SHAPES, results, strict=True):
        np.testing.assert_array_equal(result, arrays[name], err_msg=f"{name} after\n{body}")
    return compiled


@given(st.randoms(use_true_random=False))
def test_random_loops_agree_with_python(chance):
    check("\n".join(Writer(chance).block([], [], 4)))
