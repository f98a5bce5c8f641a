"""Integer arithmetic, logic and bit fields."""

from shardforge.simulator.code import Code
from shardforge.simulator.instructions.rules import Operands, rule, typed

INTEGER = r"\.([su](?:16|32|64))"
_WORDS = r"\.([su](?:32|64))"


def unsigned(type: str) -> str:
    """The engine's type for work in which neither the sign nor the bits above the value matter."""
    return "u64" if type.endswith("64") else "u32"


@rule("add|sub", INTEGER)
@rule("and|or|xor", r"\.(b16|b32|b64|pred)")
def modular(code: Code, operands: Operands, name: str, type: str) -> None:
    code.emit(f"{name}.{unsigned(type)}", *typed(code, operands, type, type, type))


@rule("neg", r"\.(s16|s32|s64)")
@rule("not", r"\.(b16|b32|b64)")
def modular_unary(code: Code, operands: Operands, name: str, type: str) -> None:
    code.emit(f"{name}.{unsigned(type)}", *typed(code, operands, type, type))


@rule("not", r"\.pred")
def invert(code: Code, operands: Operands, name: str) -> None:
    code.emit("xor.u32", *typed(code, operands, "pred", "pred"), code.constant(1))


@rule("div|rem|min|max", INTEGER)
def ordered(code: Code, operands: Operands, name: str, type: str) -> None:
    code.emit(f"{name}.{type}", *typed(code, operands, type, type, type))


@rule("abs", r"\.(s16|s32|s64)")
def absolute(code: Code, operands: Operands, name: str, type: str) -> None:
    code.emit(f"abs.{type}", *typed(code, operands, type, type))


@rule("mul|mad", rf"\.(lo|hi){INTEGER}")
@rule("mul|mad", r"\.(wide)\.([su](?:16|32))")
def multiply(code: Code, operands: Operands, name: str, part: str, type: str) -> None:
    result = f"{type[0]}{2 * int(type[1:])}" if part == "wide" else type
    if name == "mul":
        code.emit(_product(part, type), *typed(code, operands, result, type, type))
        return
    target, a, b, c = typed(code, operands, result, type, type, result)
    if part == "lo":
        code.emit(f"mad.lo.{unsigned(type)}", target, a, b, c)
    else:
        code.emit(f"add.{unsigned(result)}", target, code.compute(_product(part, type), a, b), c)


def _product(part: str, type: str) -> str:
    return f"mul.{part}.{unsigned(type) if part == 'lo' else type}"


@rule("add|sub", rf"()(\.cc){_WORDS}")
@rule("addc|subc", rf"()(\.cc)?{_WORDS}")
@rule("mad", rf"\.(lo|hi)(\.cc){_WORDS}")
@rule("madc", rf"\.(lo|hi)(\.cc)?{_WORDS}")
def with_carry(code: Code, operands: Operands, name: str, part: str, sets_carry: str, type: str) -> None:
    if part:
        target, left, right, b = typed(code, operands, type, type, type, type)
        a = code.compute(_product(part, type), left, right)
    else:
        target, a, b = typed(code, operands, type, type, type)
    operation = "subc" if name.startswith("sub") else "addc"
    carry = code.carry() if name.endswith("c") else code.constant(0)
    result = code.compute(f"{operation}.{unsigned(type)}", a, b, carry)
    if sets_carry:
        code.emit(f"{operation}.carry.{unsigned(type)}", code.carry(), a, b, carry)
    code.move(target, result, int(type[1:]))


@rule("shl", r"\.(b16|b32|b64)")
@rule("shr", r"\.([bsu](?:16|32|64))")
def shift(code: Code, operands: Operands, name: str, type: str) -> None:
    operation = f"shl.{unsigned(type)}" if name == "shl" else f"shr.{type.replace('b', 'u')}"
    code.emit(operation, *typed(code, operands, type, type, "u32"))


@rule("shf", r"\.(l|r)\.(wrap|clamp)\.b32")
def funnel_shift(code: Code, operands: Operands, name: str, direction: str, mode: str) -> None:
    target, low, high, amount = typed(code, operands, "b32", "b32", "b32", "u32")
    if mode == "wrap":
        amount = code.compute("and.u32", amount, code.constant(31))
    code.emit(f"shf.{direction}", target, low, high, amount)


@rule("popc|clz|brev", r"\.(b32|b64)")
def bits(code: Code, operands: Operands, name: str, type: str) -> None:
    code.emit(f"{name}.{unsigned(type)}", *typed(code, operands, type if name == "brev" else "u32", type))


@rule("bfind", r"(\.shiftamt)?\.(u32|u64)")
def find_bit(code: Code, operands: Operands, name: str, from_top: str, type: str) -> None:
    target, value = typed(code, operands, "u32", type)
    zeros = code.compute(f"clz.{type}", value)
    if from_top:
        code.emit("selp.u32", target, code.constant(-1), zeros, code.compute(f"eq.{type}", value, code.constant(0)))
    else:
        code.emit("sub.u32", target, code.constant(int(type[1:]) - 1), zeros)


@rule("bfe", _WORDS)
def extract_field(code: Code, operands: Operands, name: str, type: str) -> None:
    code.emit(f"bfe.{type}", *typed(code, operands, type, type, "u32", "u32"))


@rule("bfi", r"\.(b32|b64)")
def insert_field(code: Code, operands: Operands, name: str, type: str) -> None:
    code.emit(f"bfi.{unsigned(type)}", *typed(code, operands, type, type, type, "u32", "u32"))


@rule("prmt|lop3", r"\.b32")
def by_table(code: Code, operands: Operands, name: str) -> None:
    code.emit(name, *typed(code, operands, *["b32"] * (4 if name == "prmt" else 5)))


@rule("dp4a", r"()\.([su]32)\.([su]32)")
@rule("dp2a", r"\.(lo|hi)\.([su]32)\.([su]32)")
def dot_product(code: Code, operands: Operands, name: str, part: str, left: str, right: str) -> None:
    target, a, b, total = typed(code, operands, "b32", left, right, "b32")
    count = int(name[2])
    for number in range(count):
        fields = (left, a, 32 // count, number), (right, b, 8, number + 2 * (part == "hi"))
        factors = [
            code.compute(f"bfe.{type}", word, code.constant(bits * place), code.constant(bits))
            for type, word, bits, place in fields
        ]
        total = code.compute("mad.lo.u32", *factors, total)
    code.move(target, total, 32)
