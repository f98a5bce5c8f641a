"""A vector times a matrix. Memory sets its speed, so the matrix is streamed once, and decoded in registers."""

from compiler.ir.contraction import Contraction
from compiler.ir.stages import Stage
from compiler.machine import Gpu
from compiler.schedule.cuda.blocks import BlockBuilder
from compiler.schedule.cuda.column_reduction import column_reduction
from compiler.schedule.cuda.row_reduction import row_reduction


def gemv(stage: Stage, gpu: Gpu, builder: BlockBuilder) -> str | None:
    if not (product := Contraction.of(stage)):
        return "it is no sum of products"
    if product.rows:
        return "neither factor is a vector"
    # The threads run along whichever dimension of the matrix is contiguous.
    return row_reduction(stage, gpu, builder) and column_reduction(stage, gpu, builder)
