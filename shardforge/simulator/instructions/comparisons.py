"""Comparisons, and choosing by their results."""

from shardforge.simulator.code import Code
from shardforge.simulator.errors import Unsupported
from shardforge.simulator.instructions.halves import HALF, emit_joined, widened
from shardforge.simulator.instructions.integers import unsigned
from shardforge.simulator.instructions.rules import Operands, exactly, rule, typed
from shardforge.simulator.scalars import BITS

_FLOAT_TEST = r"\.((?:eq|ne|lt|le|gt|ge)u?|num|nan)"
_COMBINE = r"(?:\.(and|or|xor))?"
_SYNONYMS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_ONES = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}


def _comparisons(code: Code, test: str, ftz: str, type: str, a: int, b: int) -> list[tuple[str, int, int]]:
    """The operation and the sources for each element."""
    test = _SYNONYMS.get(test, test)
    if test[0] == "g":
        test, a, b = f"l{test[1:]}", b, a
    if "f16" in type:
        pairs = zip(widened(code, a, type, ftz), widened(code, b, type, ftz), strict=True)
        return [(f"{test}.f64", *pair) for pair in pairs]
    if ftz:
        a, b = code.compute("ftz.f32", a), code.compute("ftz.f32", b)
    return [(f"{test}.{type.replace('b', 'u')}", a, b)]


@rule("setp", rf"\.(eq|ne){_COMBINE}()\.(b16|b32|b64)")
@rule("setp", rf"\.(eq|ne|lt|le|gt|ge){_COMBINE}()\.([su](?:16|32|64))")
@rule("setp", rf"\.(lo|ls|hi|hs){_COMBINE}()\.(u16|u32|u64)")
@rule("setp", rf"{_FLOAT_TEST}{_COMBINE}(\.ftz)?\.(f32|b?f16(?:x2)?)")
@rule("setp", rf"{_FLOAT_TEST}{_COMBINE}()\.(f64)")
def set_predicate(code: Code, operands: Operands, name: str, test: str, combine: str, ftz: str, type: str) -> None:
    predicates, a, b, *other = exactly(4 if combine else 3, operands)
    targets = [code.target(each, "pred") for each in predicates.split("|")]
    comparisons = _comparisons(code, test, ftz, type, code.source(a, type), code.source(b, type))
    if len(targets) == len(comparisons) == 1 and not combine:
        operation, left, right = comparisons[0]
        code.emit(operation, targets[0], left, right)
        return
    results = [code.compute(*comparison) for comparison in comparisons]
    if len(results) < len(targets):
        results.append(code.compute("xor.u32", results[0], code.constant(1)))
    if len(results) != len(targets):
        raise Unsupported(f"this sets {len(results)} predicates")
    if combine:
        results = [code.compute(f"{combine}.u32", result, code.source(other[0], "pred")) for result in results]
    # A predicate that also guards the instruction must change last.
    for target, result in sorted(zip(targets, results, strict=True), key=lambda pair: pair[0] == abs(code.guard)):
        code.move(target, result)


@rule("set", rf"{_FLOAT_TEST}(\.ftz)?\.([su]32|f32)\.(f32)")
@rule("set", rf"{_FLOAT_TEST}()\.([su]32|f32)\.(f64)")
@rule("set", r"\.(eq|ne|lt|le|gt|ge)()\.([su]32|f32)\.([su](?:16|32|64))")
@rule("set", rf"{_FLOAT_TEST}(\.ftz)?\.([su]16|b?f16)\.(b?f16|f32)")
@rule("set", rf"{_FLOAT_TEST}(\.ftz)?\.([su]32|b?f16x2)\.(b?f16x2)")
@rule("set", rf"{_FLOAT_TEST}(\.ftz)?\.([su]32){HALF}")
def set_value(code: Code, operands: Operands, name: str, test: str, ftz: str, result: str, type: str) -> None:
    target, a, b = typed(code, operands, result, type, type)
    true, false = code.constant(_ONES.get(result.removesuffix("x2"), -1)), code.constant(0)
    tests = [code.compute(*comparison) for comparison in _comparisons(code, test, ftz, type, a, b)]
    emit_joined(code, target, [code.compute("selp.u32", true, false, each) for each in tests])


@rule("testp", r"\.(finite|infinite|number|notanumber)\.(f32|f64)")
def classify(code: Code, operands: Operands, name: str, kind: str, type: str) -> None:
    target, value = typed(code, operands, "pred", type)
    test = {"finite": "lt", "infinite": "eq", "number": "num", "notanumber": "nan"}[kind]
    infinity = code.constant(0x7F8 << 20 if BITS[type] == 32 else 0x7FF << 52)
    code.emit(f"{test}.{type}", target, code.compute(f"abs.{type}", value), infinity)


@rule("selp", r"\.([bsu](?:16|32|64)|f32|f64)")
def select(code: Code, operands: Operands, name: str, type: str) -> None:
    code.emit(f"selp.{unsigned(type)}", *typed(code, operands, type, type, type, "pred"))
