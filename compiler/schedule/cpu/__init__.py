"""The schedule rules for CPUs. They match the structure of a stage, never the name of an op."""

from compiler.schedule.cpu.attention import attention
from compiler.schedule.cpu.column_reduction import column_reduction
from compiler.schedule.cpu.elementwise import elementwise
from compiler.schedule.cpu.fallback import fallback
from compiler.schedule.cpu.gemv import gemv
from compiler.schedule.cpu.matmul import matmul
from compiler.schedule.cpu.row_reduction import row_reduction
from compiler.schedule.cpu.stencil import stencil
from compiler.schedule.cpu.transpose import transpose
from compiler.schedule.cpu.winograd import winograd

RULES = (winograd, attention, matmul, stencil, gemv, row_reduction, column_reduction, transpose, elementwise, fallback)
"""The first that accepts wins."""
