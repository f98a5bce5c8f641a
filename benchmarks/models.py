"""The public models that are raced. Each is downloaded by name, or exported from PyTorch, the first time."""

import functools
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import Array, is_close

_EXPORTS = Path(__file__).parents[1] / "build" / "models"


@dataclass(frozen=True)
class Model:
    title: str
    path: Callable[[], Path]
    arguments: Callable[[], dict[str, Array]]
    agrees: Callable[[Array, Array], bool] = is_close

    def module(self) -> tuple[Path, dict[str, Array]]:
        return self.path(), {}

    def onnx_model(self) -> Path:
        return self.path()

    def expected(self) -> Array:
        """What ONNX Runtime gives with its rewrites turned off."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return np.asarray(onnxruntime.InferenceSession(self.path(), options).run(None, self.arguments())[0])


def _downloaded(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def _exported(repository: str, kind: str, arguments: Callable[[], dict[str, Array]], dynamic: dict[int, str]) -> Path:
    """In a process of its own, so that PyTorch's threads and memory are gone by the time of the race."""
    path = _EXPORTS / repository.replace("/", "--") / "model.onnx"
    if not (done := path.with_suffix(".done")).exists():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_export, (repository, kind, arguments(), dynamic, path))
        done.touch()
    return path


def _export(repository: str, kind: str, arguments: dict[str, Array], dynamic: dict[int, str], path: Path) -> None:
    import torch
    import transformers

    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()
    model.config.use_cache = False
    # PyTorch would fix a batch of 1 for good.
    examples: dict[str, Any] = {name: torch.from_numpy(np.concatenate([each] * 2)) for name, each in arguments.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    shapes = dict.fromkeys(examples, dynamic)
    torch.onnx.export(model, (), path, kwargs=examples, dynamic_shapes=shapes, output_names=["logits"], verbose=False)


def _tokens(length: int, *zeros: str) -> dict[str, Array]:
    ids = np.random.default_rng(0).integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **{name: np.zeros_like(ids) for name in zeros}}


def _points_alike(result: Array, expected: Array) -> bool:
    """Under dynamic quantisation one rounding that falls the other way changes all that follows, in any engine."""
    return bool(np.vdot(result, expected) >= 0.99 * np.linalg.norm(result) * np.linalg.norm(expected))


def _image() -> dict[str, Array]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


_minilm = functools.partial(_downloaded, "Xenova/all-MiniLM-L6-v2")
_sentence = functools.partial(_tokens, 128, "token_type_ids")
_prompt = functools.partial(_tokens, 64)

MODELS = {
    "minilm": Model("MiniLM at 128 tokens", lambda: _minilm("onnx/model.onnx"), _sentence),
    "resnet": Model(
        "ResNet-50",
        lambda: _exported("microsoft/resnet-50", "AutoModelForImageClassification", _image, {0: "batch"}),
        _image,
    ),
    "smollm": Model(
        "SmolLM2-135M at 64 tokens",
        lambda: _exported(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", _prompt, {0: "batch", 1: "length"}
        ),
        _prompt,
    ),
    "minilm-int8": Model(
        "MiniLM in int8 at 128 tokens", lambda: _minilm("onnx/model_quantized.onnx"), _sentence, _points_alike
    ),
}
