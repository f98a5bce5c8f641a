import numpy as np
import pytest

from tests.harness import build, on_every_target


@on_every_target
@pytest.mark.parametrize(("shape", "axis"), [((2**24,), 0), ((2**20, 16), 0), ((2**18, 3, 5), (0, 2))])
def test_the_error_of_a_sum_does_not_grow_with_its_length(shape, axis, target):
    x = np.full(shape, 1.1, "f4")
    mean = build(f"R.mean(x, {axis})", {"x": (("n", *shape[1:]), "float32")}, target=target)(x)
    np.testing.assert_allclose(mean, 1.1, rtol=5e-6)
