"""`shardforge inspect`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table

from api_schemas.manifest import FunctionInfo, KernelInfo, Manifest, ValueInfo
from shardforge.artifact import Artifact, ArtifactError
from shardforge.cli.exits import fail, using_file

ArtifactPath = Annotated[Path, typer.Argument(metavar="ARTIFACT", help="The zip that `compile` wrote.")]

_WIDTH_OF_A_PIPE = 160


def inspect_command(
    path: ArtifactPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole manifest, as JSON.")] = False,
) -> None:
    """Show an artifact's functions, placements, collectives and kernels."""
    artifact = open_artifact(path)
    if as_json:
        print(json.dumps(artifact.manifest, indent=2))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_PIPE
    _print_summary(console, artifact.info)
    for name, function in artifact.info.functions.items():
        _print_function(console, name, function)


def open_artifact(path: Path) -> Artifact:
    with using_file(path, "read"):
        try:
            return Artifact.open(path)
        except ArtifactError as error:
            fail(error)


def describe_type(value: ValueInfo) -> str:
    sizes = ", ".join(map(str, value.shape or []))
    match value.kind:
        case "tensor":
            return f"{value.dtype}[{sizes}]"
        case "shape":
            return f"shape({sizes})"
        case "scalar":
            return str(value.dtype) if value.value is None else f"size {value.value}"
        case "tuple":
            return f"({', '.join(map(describe_type, value.fields or []))})"
        case "cache":
            return "cache"


def _print_summary(console: Console, manifest: Manifest) -> None:
    console.print(f"target {manifest.target}, format {manifest.format_version}, files {', '.join(manifest.files)}")
    for index, mesh in enumerate(manifest.meshes):
        axes = f" ({', '.join(mesh.axes)})" if mesh.axes else ""
        console.print(f"mesh[{index}]: {'x'.join(map(str, mesh.shape))}{axes}, devices {list(mesh.device_ids)}")
    for warning in manifest.warnings:
        console.print(warning.render(), style="yellow")


def _print_function(console: Console, name: str, function: FunctionInfo) -> None:
    def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        grid = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, header_style="dim")
        for row in rows:
            grid.add_row(*("" if cell is None else str(cell) for cell in row))
        if grid.rows:
            console.print(Padding(grid, (1, 0, 0, 1), expand=False))

    def kernel_rows(kernels: list[KernelInfo]) -> list[Sequence[object]]:
        return [(kernel.name, kernel.schedule, ", ".join(kernel.ops)) for kernel in kernels]

    console.print(f"\nfunction {name}", style="bold")
    console.print(f"  workspace: {function.workspace_bytes} bytes")
    table(
        ("parameter", "type", ""),
        [(value.name, describe_type(value), "weight" if value.weight else "") for value in function.params],
    )
    table(("result", "type"), [(value.name, describe_type(value)) for value in function.results])
    table(("value", "placement"), function.placements.items())
    table(
        ("collective", "mesh axes", "bytes", "line", "cause"),
        [(each.kind, each.mesh_axes, each.bytes, each.line, each.cause) for each in function.collectives],
    )
    table(("kernel", "schedule", "ops"), kernel_rows(function.kernels))
    table(("kernel, run once in bind", "schedule", "ops"), kernel_rows(function.bind_kernels))
