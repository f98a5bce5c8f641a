import numpy as np
import pytest

from tests.compiler.ops.tables import agree, on_three_devices, wide
from tests.harness import random

SUMS = {
    "ij,jk->ik": "ab",
    "ij,jk": "ab",
    "ji": "a",
    "ij->": "a",
    "jj": "s",
    "jj->j": "s",
    "ij,ij->i": "aa",
    "ij,kl->li": "ab",
    "...ij,jk->...ki": "tb",
    "b...j,...j->b...": "ta",
    "...j,...j": "tr",
    "bij,xj->bxi": "tr",
    "ij,ij->ij": "ar",
    "ij, kl, jm, mk -> li": "acsb",
    "jj,ij,Bij->B": "sat",
}


def einsums(**arrays):
    return {
        f"R.einsum([{', '.join(names)}], '{subscripts}')": np.einsum(
            subscripts, *(wide(arrays[name]) for name in names)
        ).astype(arrays["a"].dtype)
        for subscripts, names in SUMS.items()
    }


def operands(i, j, dtype="float32"):
    shapes = {"a": (i, j), "b": (j, 19), "c": (19, 2), "s": (j, j), "t": (3, i, j), "r": (1, j)}
    return {name: random(*shape, dtype=dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_einsum(dtype):
    agree(einsums, operands(5, 7, dtype))


def test_einsum_of_any_size():
    symbolic = {"a": ("i", "j"), "b": ("j", 19), "s": ("j", "j"), "t": (3, "i", "j"), "r": (1, "j")}
    agree(einsums, operands(5, 37), operands(1, 1), operands(2, 0), symbolic=symbolic)


def test_einsum_on_a_mesh():
    agree(einsums, operands(5, 7), mesh=on_three_devices(a=1, t=0))


def test_a_chain_is_a_matrix_product_for_each_pair():
    def cases(a, b, c):
        return {"R.einsum([a, c, b], 'ij,kl,jk->il')": (wide(a) @ b @ c).astype("f4")}

    compiled = agree(cases, {"a": random(20, 30), "b": random(30, 40), "c": random(40, 50)})
    assert compiled.schedules == ["matmul", "matmul"]
