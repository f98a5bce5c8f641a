"""The schedule rules for CUDA. They match the structure of a stage, never the name of an op."""

from compiler.schedule.cuda.attention import attention
from compiler.schedule.cuda.column_reduction import column_reduction
from compiler.schedule.cuda.cutlass import cutlass
from compiler.schedule.cuda.elementwise import elementwise
from compiler.schedule.cuda.fallback import fallback
from compiler.schedule.cuda.gemv import gemv
from compiler.schedule.cuda.matmul import matmul
from compiler.schedule.cuda.row_reduction import row_reduction
from compiler.schedule.cuda.tensor_core_matmul import tensor_core_matmul
from compiler.schedule.cuda.transpose import transpose

RULES = (
    attention,
    cutlass,
    tensor_core_matmul,
    matmul,
    gemv,
    row_reduction,
    column_reduction,
    transpose,
    elementwise,
    fallback,
)
"""The first that accepts wins."""
