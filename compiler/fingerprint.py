"""Identifies this compiler, so that no cache serves what another one built."""

import functools
import hashlib
from importlib import metadata
from pathlib import Path

import api_schemas

_TOOLS = ("llvmlite", "onnx", "ziglang")


@functools.cache
def fingerprint() -> str:
    """A digest of the compiler's own source, and of the versions of the tools that read models and make code."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parent, Path(api_schemas.__file__).parent):
        for path in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".c", ".h", ".cu", ".cuh")):
            digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes() + b"\0")
    for tool in _TOOLS:
        digest.update(f"{tool}=={metadata.version(tool)}\0".encode())
    return digest.hexdigest()[:16]
