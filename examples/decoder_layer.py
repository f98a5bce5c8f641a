"""A Llama-style decoder layer on 1, 2 and 3 devices: prefill, then decode steps, all checked against NumPy."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shardforge

MODULE = Path(__file__).with_name("decoder_layer.tvmscript")

Array = NDArray[np.floating[Any]]


@dataclasses.dataclass(frozen=True)
class Layer:
    """The module's sizes, which are the constants at the top of its text."""

    width: int = 256
    heads: int = 8
    kv_heads: int = 4
    head_size: int = 32
    hidden: int = 688

    def source(self) -> str:
        text = MODULE.read_text(encoding="utf-8")
        return re.sub(r"(?m)^([A-Z_]+) = \d+$", lambda line: f"{line[1]} = {getattr(self, line[1].lower())}", text)

    def random_weights(self) -> dict[str, Array]:
        generator = np.random.default_rng(0)

        def gain() -> Array:
            return 0.5 + generator.random(self.width, np.float32)

        def projection(outputs: int, inputs: int) -> Array:
            return generator.standard_normal((outputs, inputs), np.float32) * np.float32(inputs**-0.5)

        return {
            "attention_gain": gain(),
            "q_proj": projection(self.heads * self.head_size, self.width),
            "k_proj": projection(self.kv_heads * self.head_size, self.width),
            "v_proj": projection(self.kv_heads * self.head_size, self.width),
            "o_proj": projection(self.width, self.heads * self.head_size),
            "mlp_gain": gain(),
            "gate_proj": projection(self.hidden, self.width),
            "up_proj": projection(self.hidden, self.width),
            "down_proj": projection(self.width, self.hidden),
        }

    def random_tokens(self, count: int) -> Array:
        return np.random.default_rng(1).standard_normal((count, self.width), np.float32)

    def reference(self, tokens: Array, weights: Mapping[str, Array]) -> Array:
        """The whole sequence at once, without a cache, in float64."""
        x = tokens.astype(np.float64)
        normed = rms_norm(x) * weights["attention_gain"]
        q, k, v = ((normed @ weights[f"{name}_proj"].T).reshape(len(x), -1, self.head_size) for name in "qkv")
        k, v = (each.repeat(self.heads // self.kv_heads, axis=1) for each in (k, v))
        scores = np.einsum("ihc,jhc->hij", rotary(q), rotary(k)) / np.sqrt(self.head_size)
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        mixed = np.einsum("hij,jhc->ihc", shares / shares.sum(-1, keepdims=True), v)
        attended = x + mixed.reshape(len(x), -1) @ weights["o_proj"].T

        normed = rms_norm(attended) * weights["mlp_gain"]
        gate, up = normed @ weights["gate_proj"].T, normed @ weights["up_proj"].T
        return np.asarray(attended + (gate / (1 + np.exp(-gate)) * up) @ weights["down_proj"].T)


def rms_norm(x: Array) -> Array:
    return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5))


def rotary(x: Array) -> Array:
    """Each head's two halves are the real and imaginary parts of numbers that turn with the position."""
    real, imaginary = np.split(x, 2, -1)
    speeds = 10000.0 ** -np.linspace(0, 1, real.shape[-1], endpoint=False)
    turned = (real + 1j * imaginary) * np.exp(1j * np.arange(len(x))[:, None, None] * speeds)
    return np.concatenate([turned.real, turned.imag], -1)


def generate(step: Callable[..., Array], chunks: Sequence[Array]) -> Iterator[Array]:
    """Feeds one sequence to the layer, chunk by chunk. The caches carry what came before."""
    k_cache, v_cache = shardforge.KVCache(), shardforge.KVCache()
    for chunk in chunks:
        yield step(chunk, (len(k_cache) + len(chunk),), k_cache, v_cache)


def main() -> None:
    layer, prompt, steps = Layer(), 19, 5
    weights, tokens = layer.random_weights(), layer.random_tokens(prompt + steps)
    chunks = np.split(tokens, range(prompt, prompt + steps))
    expected = layer.reference(tokens, weights)
    total = sum(weight.nbytes for weight in weights.values())

    for devices in (1, 2, 3):
        function = shardforge.load(shardforge.compile(MODULE, mesh=str(devices)))["main"]
        result = np.concatenate(list(generate(function.bind(**weights), chunks)))
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)

        print(f"Mesh of {devices}: a prefill of {prompt} tokens and {steps} decode steps match NumPy")
        print(f"  largest error: {np.abs(result - expected).max():.1e}")
        print("  weights held:", ", ".join(f"{int(each.weights) / total:.0%}" for each in function.info.memory))
        for collective in function.info.collectives:
            print(f"  {collective.kind} at line {collective.line}: {collective.cause}")


if __name__ == "__main__":
    main()
