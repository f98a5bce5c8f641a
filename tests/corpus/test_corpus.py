"""Each folder of `cases` holds a module, with results and placements from Apache TVM and NumPy. See README.md."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from tests.harness import compile_verified, fenced, load, on_cuda_too, on_every_target

CASES = Path(__file__).parent / "cases"
NAMES = sorted(str(path.parent.relative_to(CASES)) for path in CASES.glob("*/*/case.json"))


def arrays_named(data, prefix, suffix):
    names = (f"{prefix}{number}{suffix}" for number in itertools.count())
    return [data[name] for name in itertools.takewhile(data.__contains__, names)]


def argument(param, arrays):
    if param.kind == "tuple":
        return tuple(argument(field, arrays) for field in param.fields)
    array = next(arrays)
    return fenced(array) if param.kind == "tensor" else array.tolist()


def flat(result):
    return [leaf for part in result for leaf in flat(part)] if isinstance(result, tuple) else [result]


@on_cuda_too
@on_every_target
@pytest.mark.parametrize("name", NAMES)
def test_case(name, target):
    case = json.loads((CASES / name / "case.json").read_text())
    artifact = compile_verified(CASES / name / "module.txt", case.get("workers"), target)
    function = load(artifact)[case["entry"]]
    assert case.get("placements", {}).items() <= function.info.placements.items()
    assert len(function.info.kernels) <= case.get("max_kernels", np.inf)
    # A reducer of a user's own must run in its written order, which only the fallback does along a row.
    assert "fallback" not in [kernel.schedule for kernel in function.info.kernels] or "argmax" in name
    for data in map(np.load, sorted((CASES / name).glob("data*.npz"))):
        workers = [f"_w{rank}" for rank in range(case.get("workers", 0))]
        inputs = [iter(arrays_named(data, "in", worker)) for worker in workers or [""]]
        calls = [[argument(param, each) for param in function.info.params] for each in inputs]
        results = function.per_device(calls) if workers else [function(*calls[0])]
        for result, worker in zip(results, workers or [""], strict=True):
            for got, want in zip(flat(result), arrays_named(data, "out", worker), strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), case["rtol"], case["atol"])
