"""Assembles the artifact. Nothing in it depends on the time or the machine, so a request always gives the same bytes."""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from api_schemas.manifest import FunctionInfo, Manifest
from compiler.codegen.header import write_header
from compiler.codegen.manifest import constant_name, identifiers
from compiler.fingerprint import fingerprint
from compiler.ir.graph import Module


def package(module: Module, functions: Mapping[str, FunctionInfo], library: bytes, target: str) -> bytes:
    files = {"model.so": library}
    constants = {
        constant_name(function, buffer): np.ascontiguousarray(array)
        for function in module.functions
        for buffer, array in function.constants.items()
    }
    offsets: dict[str, int] = {}
    if constants:
        files["weights.safetensors"] = safetensors.numpy.save(constants)
        offsets = _data_offsets(files["weights.safetensors"])
    by_identifier = dict(zip(identifiers(list(functions)), functions.values(), strict=True))
    files["model.h"] = write_header(target, by_identifier, module.meshes, offsets).encode()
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


def _data_offsets(weights: bytes) -> dict[str, int]:
    data_start = 8 + int.from_bytes(weights[:8], "little")
    return {name: data_start + entry["data_offsets"][0] for name, entry in json.loads(weights[8:data_start]).items()}
