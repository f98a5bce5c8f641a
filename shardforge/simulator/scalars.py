"""PTX's types, and its literals."""

import re
import struct

from shardforge.simulator.errors import Unsupported

BITS = {
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    "f16": 16,
    "bf16": 16,
    "f16x2": 32,
    "bf16x2": 32,
    "f32": 32,
    "f64": 64,
    "pred": 1,
}

_INTEGER = re.compile(r"(-?)(?:0[xX]([\da-fA-F]+)|0[bB]([01]+)|0([0-7]*)|([1-9]\d*))U?")
_FLOAT_BITS = re.compile(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})")
_DECIMAL = re.compile(r"-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


def integer(text: str) -> int:
    if not (match := _INTEGER.fullmatch(text)):
        raise Unsupported(f"{text!r} is not an integer")
    assert match.lastindex is not None
    value = int(match[match.lastindex] or "0", (16, 2, 8, 10)[match.lastindex - 2])
    return -value if match[1] else value


def literal(text: str, type: str) -> int:
    """The bits of a literal, as an operand of `type`."""
    bits = BITS[type]
    if match := _FLOAT_BITS.fullmatch(text):
        digits = match[1] or match[2]
        if 4 * len(digits) == bits and type[0] in "bf":
            return int(digits, 16)
        return _float_bits(struct.unpack(">f" if match[1] else ">d", bytes.fromhex(digits))[0], text, type)
    if _DECIMAL.fullmatch(text):
        return _float_bits(float(text), text, type)
    value = integer(text)
    if type == "pred":
        return int(value != 0)
    if "f" in type and value:
        raise Unsupported(f"the integer {text} is given for a .{type}")
    return value % (1 << bits)


def _float_bits(value: float, text: str, type: str) -> int:
    if type not in ("f32", "f64") or (type == "f32" and abs(value) >= 2.0**128 - 2.0**103):
        raise Unsupported(f"the float {text} is given for a .{type}")
    return int.from_bytes(struct.pack(">f" if type == "f32" else ">d", value))
