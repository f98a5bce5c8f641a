"""`weights.safetensors`: the module's constants, which compiled code reads in place."""

import hashlib
import json
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from compiler.ir.graph import Function, Module
from compiler.ir.scalar import Buffer


class Weights:
    """A constant is named by its content, so one that several functions use is stored once."""

    def __init__(self, module: Module) -> None:
        arrays = {
            (function, buffer): array for function in module.functions for buffer, array in function.constants.items()
        }
        self._names = {key: _name(array) for key, array in arrays.items()}
        self.file = (
            safetensors.numpy.save({self._names[key]: np.ascontiguousarray(array) for key, array in arrays.items()})
            if arrays
            else b""
        )
        self._data_start = 8 + int.from_bytes(self.file[:8], "little")
        self._table = json.loads(self.file[8 : self._data_start] or "{}")

    def offsets(self, function: Function) -> dict[Buffer, int]:
        """Where in the file each of the function's constants starts."""
        entries = {buffer: self._table[self._names[function, buffer]] for buffer in function.constants}
        return {buffer: self._data_start + entry["data_offsets"][0] for buffer, entry in entries.items()}


def _name(array: NDArray[Any]) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()[:32]
