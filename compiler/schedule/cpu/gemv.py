"""A vector times a matrix. Memory sets its speed, so the matrix is streamed once, and decoded in registers."""

from compiler.ir.contraction import Contraction
from compiler.ir.stages import Stage
from compiler.machine import Machine
from compiler.schedule.analysis import reads_densely
from compiler.schedule.builder import Builder
from compiler.schedule.cpu.fallback import across_lanes
from compiler.schedule.cpu.tiles import Tile


def gemv(stage: Stage, machine: Machine, builder: Builder) -> str | None:
    if not (product := Contraction.of(stage)):
        return "it is no sum of products"
    tile = Tile.of(product, machine)
    if product.columns[-1] is not stage.axes[-1] or not reads_densely(product.right, stage.axes[-1], tile.width):
        return "the matrix is not contiguous along the result"
    widths = (tile.columns, tile.width) if tile.vectors > 1 else (tile.width,)
    across_lanes(stage, builder, stage.axes, widths, block=tile.columns)
    return None
