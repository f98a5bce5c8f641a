"""Writes the inputs of small_mlp.tvmscript, and the outputs that NumPy computes from them, beside this file."""

from pathlib import Path

import numpy as np

folder, generator = Path(__file__).parent, np.random.default_rng(0)
x, w1, w2 = (generator.standard_normal(shape, np.float32) for shape in [(5, 16), (16, 32), (32, 16)])
y = np.maximum(x.astype(np.float64) @ w1, 0) @ w2

np.savez(folder / "inputs.npz", x=x, w1=w1, w2=w2)
np.savez(folder / "expected.npz", out0=y.astype(np.float32))
