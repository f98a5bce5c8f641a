"""`manifest.json`: what an artifact holds, and how to call it."""

from typing import Literal

from pydantic import BaseModel, Field

from api_schemas.diagnostics import Diagnostic
from api_schemas.mesh import Mesh

FORMAT_VERSION = 1

Size = int | str
"""A number, or an integer expression in Python's syntax (+, -, *, //, %, min, max) over a function's symbols."""

POSITION = "_position"
"""The symbol that stands for a device's row-major position in its mesh."""


class Shard(BaseModel):
    """The block of a split tensor that one device holds."""

    offset: list[Size]
    shape: list[Size]
    parts: list[int] = Field(description="Into how many blocks each dimension is cut.")


class ValueInfo(BaseModel):
    """A parameter or a result. Its shape is the whole tensor's, whatever the mesh."""

    name: str
    kind: Literal["tensor", "shape", "scalar", "tuple", "cache"]
    shape: list[Size] | None = None
    dtype: str | None = None
    fields: list["ValueInfo"] | None = None
    value: Size | None = Field(default=None, description="Of a scalar that is a size, and so has no buffer.")
    cache: int | None = Field(
        default=None, description="A cache's place among the function's. A result may share it with a parameter."
    )
    weight: bool = False
    shard: Shard | None = Field(default=None, description="Absent where each device holds the whole.")

    @property
    def has_buffer(self) -> bool:
        return self.kind == "tensor" or (self.kind == "scalar" and self.value is None)

    @property
    def sizes(self) -> list[Size]:
        """The sizes that an argument states, and that symbols take their values from."""
        return (self.shape or []) if self.value is None else [self.value]

    def leaves(self) -> list["ValueInfo"]:
        """The value itself, or all that is in it if it is a tuple."""
        return [self] if self.fields is None else [leaf for field in self.fields for leaf in field.leaves()]


class CollectiveInfo(BaseModel):
    kind: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "scatter", "send"]
    mesh: int
    mesh_axes: list[int]
    bytes: Size = Field(description="The size of the result on the first device.")
    line: int | None
    cause: str


class KernelInfo(BaseModel):
    name: str
    schedule: str
    ops: list[str]
    lines: list[int] = Field(description="The source lines of the ops.")
    declined: dict[str, str] = Field(description="Why each schedule rule before the one used did not apply.")
    unfused: dict[str, str] = Field(description="Why each op that feeds this kernel is not part of it.")


class NativeInfo(BaseModel):
    """How to call a function in `model.so`; `model.h` says the same in C.

    Each rank's table of pointers holds the parameters and then the results, with tuples flattened and all that has
    no buffer left out; then the content of `weights.safetensors`; then the memory that the work on weights fills;
    then the caches.
    """

    prefix: str = Field(description="The entry points are `<prefix>_prepare` and `<prefix>_run`.")
    symbols: list[str] = Field(description="The order of the table of sizes.")
    caches: int = Field(default=0, description="How many caches the table holds.")
    prepared_bytes: Size = Field(description="The memory that `prepare` fills for `run`.")
    read_by_run: list[str] = Field(description="The parameters that `run` reads; the others may be null by then.")


class FunctionInfo(BaseModel):
    params: list[ValueInfo]
    results: list[ValueInfo]
    returns_tuple: bool
    mesh: int | None = Field(description="The index of the mesh that the function runs on; none for one device.")
    placements: dict[str, str]
    collectives: list[CollectiveInfo]
    kernels: list[KernelInfo] = Field(description="The launches of one call, with those of both arms of a branch.")
    bind_kernels: list[KernelInfo] = Field(description="Work on weights alone, done once in `bind`.")
    workspace_bytes: Size
    native: NativeInfo


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    compiler: str = Field(description="The fingerprint of the compiler that made the artifact.")
    target: str
    files: dict[str, str] = Field(description='File name -> "sha256:<hex>".')
    meshes: list[Mesh]
    functions: dict[str, FunctionInfo]
    warnings: list[Diagnostic]
