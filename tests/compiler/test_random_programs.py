import numpy as np
from hypothesis import given, note
from hypothesis import strategies as st

from api_schemas.targets import runnable_targets
from tests.compiler.programs import programs
from tests.harness import Compiled


def check(program, results, **settings):
    source = program.text(results, settings.pop("num_input", None))
    note(f"{source}\n{program.symbols} {settings}")
    tolerance = 1e-2 if any(each.dtype == "float16" for each in program.params + program.values) else 1e-4
    scale = max(1, *(float(np.abs(each.array).max(initial=0)) for each in program.values))
    outputs = Compiled(source, **settings)(*(each.array for each in program.params))
    for got, want in zip(outputs, results, strict=True):
        assert (got.shape, got.dtype) == (want.array.shape, want.array.dtype), want.name
        np.testing.assert_allclose(got.astype("f8"), want.array.astype("f8"), 0, tolerance * scale, err_msg=want.name)


@given(programs(), st.sampled_from(runnable_targets()), st.integers(1, 3))
def test_fused_agrees_with_numpy(program, target, num_input):
    check(program, program.values[-1:], target=target, num_input=min(num_input, len(program.params)))


@given(programs())
def test_unfused_agrees_with_numpy(program):
    """A result is never inlined, so returning every value keeps the ops apart."""
    check(program, program.values)


@given(programs(), st.sampled_from([[2], [3], [2, 2]]), st.data())
def test_sharded_agrees_with_numpy(program, shape, data):
    named = st.sampled_from(program.params[1:] + program.values)
    placements = {}
    for value in data.draw(st.lists(named, min_size=1, max_size=3)):
        entries = st.sampled_from([*(f"S[{dim}]" for dim in range(len(value.shape))), "R"])
        placements[value.name] = ", ".join(data.draw(entries) for _ in shape)
    mesh = {"meshes": [{"shape": shape}], "placements": placements}
    check(program, program.values[-1:], mesh=mesh, num_input=data.draw(st.sampled_from([None, 2])))
