"""float16 and bfloat16 arithmetic, single or in pairs. It is done in float64, which is wide enough that rounding its
result again is as good as rounding once.
"""

from shardforge.simulator.code import Code
from shardforge.simulator.instructions.floats import ARITY
from shardforge.simulator.instructions.rules import Operands, rule, typed

HALF = r"\.(b?f16(?:x2)?)"
_FLOAT16 = r"\.(f16(?:x2)?)"


def widened(code: Code, row: int, type: str, ftz: str) -> list[int]:
    """Each element as a float64, the low one first."""
    halves = [row, code.compute("shr.u32", row, code.constant(16))] if type.endswith("x2") else [row]
    element = type.removesuffix("x2")
    return [code.compute(f"cvt.f64.{element}", _flushed(code, half, element) if ftz else half) for half in halves]


def emit_joined(code: Code, target: int, halves: list[int]) -> None:
    code.emit("join.u16" if len(halves) == 2 else "mov.u32", target, *halves)


def _flushed(code: Code, half: int, element: str) -> int:
    exponent = code.compute("and.u32", half, code.constant(0x7C00 if element == "f16" else 0x7F80))
    return code.compute("selp.u32", half, code.compute("and.u32", half, code.constant(0x8000)), exponent)


@rule("add|sub|mul", rf"(?:\.rn)?(\.ftz)?(\.sat)?(){_FLOAT16}")
@rule("add|sub|mul", r"(?:\.rn)?()()()\.(bf16(?:x2)?)")
@rule("fma", rf"\.rn(\.ftz)?(\.sat|\.relu)?(){HALF}")
@rule("min|max", rf"(\.ftz)?()(\.NaN)?{HALF}")
@rule("neg|abs", rf"(\.ftz)?()(){HALF}")
@rule("ex2|tanh", rf"\.approx(\.ftz)?()(){HALF}")
def arithmetic(code: Code, operands: Operands, name: str, ftz: str, clamp: str, nan: str, type: str) -> None:
    target, *sources = typed(code, operands, *[type] * (1 + ARITY.get(name, 1)))
    element = type.removesuffix("x2")
    results = []
    for values in zip(*(widened(code, source, type, ftz) for source in sources), strict=True):
        wide = code.compute("fma.odd.f64" if name == "fma" else f"{name}{nan}.f64", *values)
        if clamp:
            wide = code.compute(f"{clamp[1:]}.f64", wide)
        half = code.compute(f"cvt.{element}.f64", wide)
        results.append(_flushed(code, half, element) if ftz else half)
    emit_joined(code, target, results)
