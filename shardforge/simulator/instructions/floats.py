"""float32 and float64 arithmetic. Rounding, flushing and saturating are operations of their own."""

from shardforge.simulator.code import Code
from shardforge.simulator.instructions.rules import Operands, rule, typed

ROUNDING = r"(?:\.(r[nzmp]))"
ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "min": 2, "max": 2, "fma": 3}


def emit_rounded(code: Code, rounding: str, operation: str, *rows: int) -> None:
    directed = rounding not in ("", "rn")
    if directed:
        code.emit(f"round.{rounding}")
    code.emit(operation, *rows)
    if directed:
        code.emit("round.rn")


def _emit(
    code: Code, operands: Operands, name: str, type: str, rounding: str = "", ftz: str = "", sat: str = ""
) -> None:
    target, *sources = typed(code, operands, *[type] * (1 + ARITY.get(name[:3], 1)))
    if ftz:
        sources = [code.compute("ftz.f32", source) for source in sources]
    emit_rounded(code, rounding, f"{name}.{type}", target, *sources)
    if ftz:
        code.emit("ftz.f32", target, target)
    if sat:
        code.emit("sat.f32", target, target)


@rule("add|sub|mul", rf"{ROUNDING}?(\.ftz)?(\.sat)?\.(f32)")
@rule("add|sub|mul", rf"{ROUNDING}?()()\.(f64)")
@rule("fma|mad", rf"{ROUNDING}(\.ftz)?(\.sat)?\.(f32)")
@rule("div|rcp|sqrt", rf"{ROUNDING}(\.ftz)?()\.(f32)")
@rule("fma|mad|div|rcp|sqrt", rf"{ROUNDING}()()\.(f64)")
def arithmetic(code: Code, operands: Operands, name: str, rounding: str, ftz: str, sat: str, type: str) -> None:
    _emit(code, operands, "fma" if name == "mad" else name, type, rounding, ftz, sat)


@rule("min|max", r"(\.ftz)?(\.NaN)?\.(f32)")
@rule("neg|abs", r"(\.ftz)?()\.(f32)")
@rule("min|max|neg|abs", r"()()\.(f64)")
@rule("rcp|sqrt|rsqrt|ex2|lg2|sin|cos", r"\.approx(\.ftz)?()\.(f32)")
@rule("tanh", r"\.approx()()\.(f32)")
@rule("rsqrt", r"\.approx()()\.(f64)")
@rule("div", r"\.full(\.ftz)?()\.(f32)")
def unrounded(code: Code, operands: Operands, name: str, ftz: str, nan: str, type: str) -> None:
    _emit(code, operands, name + nan, type, ftz=ftz)


@rule("div", r"\.approx(\.ftz)?\.f32")
def fast_quotient(code: Code, operands: Operands, name: str, ftz: str) -> None:
    _emit(code, operands, "div.approx", "f32", ftz=ftz)


@rule("rcp|rsqrt", r"\.approx\.ftz\.f64")
def first_guess(code: Code, operands: Operands, name: str) -> None:
    _emit(code, operands, f"{name}.high", "f64")


@rule("copysign", r"\.f(32|64)")
def copy_sign(code: Code, operands: Operands, name: str, bits: str) -> None:
    target, sign, value = typed(code, operands, *[f"f{bits}"] * 3)
    sign_bit = 1 << int(bits) - 1
    sign = code.compute(f"and.u{bits}", sign, code.constant(sign_bit))
    code.emit(f"or.u{bits}", target, sign, code.compute(f"and.u{bits}", value, code.constant(sign_bit - 1)))
