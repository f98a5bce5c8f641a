"""Runs the passes as far as a test of CUTLASS's matching needs them, which compiles nothing."""

from compiler import pipeline
from compiler.ir.loops import Launch
from compiler.ir.verifier import verify
from shardforge.compilation import resolve_request
from tests.harness import CUDA, function_text

NHWC = 'data_layout="NHWC", kernel_layout="OHWI"'


def after(stage, source, options=None):
    request = resolve_request(source, {}, CUDA, options)
    results = pipeline.run_passes(request.source, request.mesh, request.target, request.options)
    result = next(result for name, result in zip(pipeline.STAGES, results, strict=True) if name == stage)
    verify(result)
    return result


def module(body, dtype="float16", **shapes):
    """A shape may come with a dtype of its own."""
    is_typed = {name: shape and isinstance(shape[0], tuple) for name, shape in shapes.items()}
    return function_text(body, {name: each if is_typed[name] else (each, dtype) for name, each in shapes.items()})


def launches(source, options=None):
    return [step for step in after("schedule", source, options)[0].steps if isinstance(step, Launch)]


def kernels(body, **shapes):
    return launches(module(body, **shapes))


def units(body, **shapes):
    return list(after("codegen", module(body, **shapes)).values())
