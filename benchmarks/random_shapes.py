"""Families of workloads, each of which draws its sizes at random. No schedule has been tuned for any of them."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from random import Random

from benchmarks.workloads import Shapes, Workload


def _size(random: Random, low: int, high: int) -> int:
    """Each order of magnitude is as likely as any other. Half of the larger sizes are round, as in real models."""
    size = round(math.exp(random.uniform(math.log(low), math.log(high))))
    return size // 16 * 16 if size >= 16 and random.random() < 0.5 else size


def _single(op: str, inputs: Shapes, weights: Shapes | None = None, **attributes: object) -> Workload:
    shapes = {**inputs, **(weights or {})}
    words = [op, *("x".join(map(str, shape)) for shape in shapes.values() if len(shape) > 1 or len(shapes) == 1)]
    words += [f"{name}={value}".replace(" ", "") for name, value in attributes.items() if name != "pads"]
    return Workload(" ".join(words), inputs, None, [(op, list(shapes), "y", attributes)], None, weights or {})


def _matmul(random: Random) -> Workload:
    batch = random.choice([(), (), (_size(random, 2, 16),)])
    rows, depth, columns = (_size(random, 8, 384 if batch else 1536) for _ in range(3))
    return _single("MatMul", {"a": (*batch, rows, depth), "b": (*batch, depth, columns)})


def _linear(random: Random) -> Workload:
    rows, depth, columns = _size(random, 1, 512), _size(random, 32, 3072), _size(random, 8, 3072)
    return _single("MatMul", {"a": (rows, depth)}, {"b": (depth, columns)})


def _image(random: Random, channels: int) -> tuple[int, ...]:
    side = _size(random, 7, min(224, math.isqrt(2**20 // channels)))
    return random.choice([1, 1, 2]), channels, side, side


def _convolve(random: Random, channels: int, filters: int, groups: int, taps: int, stride: int) -> Workload:
    weights = {"w": (filters, channels // groups, taps, taps), "bias": (filters,)}
    image = {"x": _image(random, channels)}
    return _single("Conv", image, weights, group=groups, strides=[stride] * 2, pads=[taps // 2] * 4)


def _convolution(random: Random, stride: int) -> Workload:
    return _convolve(random, _size(random, 16, 256), _size(random, 16, 256), 1, random.choice([1, 3, 3, 5]), stride)


def _few_channels(random: Random) -> Workload:
    few, many = random.randint(1, 4), _size(random, 8, 64)
    channels, filters = random.choice([(few, many), (few, many), (many, few)])
    return _convolve(random, channels, filters, 1, random.choice([3, 5, 7]), random.randint(1, 2))


def _depthwise(random: Random) -> Workload:
    channels = _size(random, 16, 768)
    return _convolve(random, channels, channels, channels, random.choice([3, 3, 5, 7]), random.randint(1, 2))


def _grouped(random: Random) -> Workload:
    groups, each = random.choice([2, 4, 8, 32]), random.choice([4, 8, 16, 24])
    return _convolve(random, groups * each, groups * each, groups, random.choice([1, 3, 3]), random.randint(1, 2))


def _tensor(random: Random, rank: int) -> tuple[int, ...]:
    """With enough elements to outweigh the call."""
    while not 2**16 <= math.prod(shape := tuple(_size(random, 3, 4096) for _ in range(rank))) <= 2**22:
        pass
    return shape


def _softmax(random: Random) -> Workload:
    shape = _tensor(random, random.randint(2, 3))
    return _single(random.choice(["Softmax", "Softmax", "LogSoftmax"]), {"x": shape}, axis=random.choice([-1, -1, 1]))


def _norm(random: Random) -> Workload:
    op = random.choice(["LayerNormalization", "RMSNormalization", "InstanceNormalization"])
    shape = _image(random, _size(random, 16, 256)) if op == "InstanceNormalization" else _tensor(random, 2)
    return _single(op, {"x": shape}, dict.fromkeys(["gain"] if op[0] == "R" else ["gain", "offset"], shape[1:2]))


def _reduction(random: Random) -> Workload:
    shape, op = _tensor(random, random.randint(2, 3)), random.choice(["ReduceSum", "ReduceMean", "ReduceMax"])
    axes = sorted(random.sample(range(len(shape)), random.randint(1, len(shape))))
    nodes = [("Constant", [], "axes", {"value_ints": axes}), (op, ["x", "axes"], "y", {})]
    return Workload(f"{op} {'x'.join(map(str, shape))} axes={axes}", {"x": shape}, None, nodes, None)


def _attention(random: Random) -> Workload:
    heads, size, keys = _size(random, 1, 16), random.choice([32, 40, 64, 80, 128]), _size(random, 32, 1024)
    queries = random.choice([1, keys, keys, _size(random, 2, 256)])
    inputs = {"q": (1, heads, queries, size), **dict.fromkeys("kv", (1, heads, keys, size))}
    return _single("Attention", inputs, is_causal=random.randint(0, queries == keys))


def _transpose(random: Random) -> Workload:
    shape = _tensor(random, random.randint(2, 4))
    while (order := random.sample(range(len(shape)), len(shape))) == sorted(order):
        pass
    return _single("Transpose", {"x": shape}, perm=order)


def _pool(random: Random) -> Workload:
    image, op = {"x": _image(random, _size(random, 16, 512))}, random.choice(["MaxPool", "AveragePool"])
    if random.random() < 0.2:
        return _single(f"Global{op}", image)
    taps, stride = random.choice([(2, 2), (3, 2), (3, 1), (5, 1)])
    return _single(op, image, kernel_shape=[taps] * 2, strides=[stride] * 2, pads=[(taps - 1) // 2] * 4)


FAMILIES: Mapping[str, Callable[[Random], Workload]] = {
    "matmul": _matmul,
    "linear": _linear,
    "convolution": partial(_convolution, stride=1),
    "strided": partial(_convolution, stride=2),
    "few-channels": _few_channels,
    "depthwise": _depthwise,
    "grouped": _grouped,
    "softmax": _softmax,
    "norm": _norm,
    "reduction": _reduction,
    "attention": _attention,
    "transpose": _transpose,
    "pool": _pool,
}


def draw(family: str, seed: int, number: int) -> Workload:
    """A case is the same whichever others are drawn."""
    return FAMILIES[family](Random(f"{family} {seed} {number}"))
