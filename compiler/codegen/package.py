"""Assembles the artifact. It holds no time and no path, so a request always gives the same bytes."""

import hashlib
import io
import zipfile
from collections.abc import Mapping

from api_schemas.manifest import FunctionInfo, Manifest
from compiler.codegen.header import write_header
from compiler.fingerprint import fingerprint
from compiler.ir.graph import Module


def package(
    module: Module, functions: Mapping[str, FunctionInfo], library: bytes, weights: bytes, target: str
) -> bytes:
    files = {"model.so": library, "model.h": write_header(target, functions.values()).encode()}
    files |= {"weights.safetensors": weights} if weights else {}
    manifest = Manifest(
        compiler=fingerprint(),
        target=target,
        files={name: f"sha256:{hashlib.sha256(content).hexdigest()}" for name, content in files.items()},
        meshes=list(module.meshes),
        functions=dict(functions),
        warnings=list(module.warnings),
    )
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        # Files are stored as they are: weights hardly compress, and can then be read in place.
        for name, content in {"manifest.json": manifest.model_dump_json(indent=1).encode(), **files}.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            writer.writestr(entry, content)
    return archive.getvalue()
