"""Where variables lie. Their addresses are far apart, so that an overrun of one never lands in another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardforge.simulator.errors import Unsupported
from shardforge.simulator.interface import REGION, Space
from shardforge.simulator.scalars import BITS, integer, literal
from shardforge.simulator.syntax import NAME, Variable

SPACING = 1 << 20
DYNAMIC_SHARED_ADDRESS = SPACING

_MODULE_WINDOW = 1 << 40
_POINTER = re.compile(rf"(?:generic\(({NAME})\)|({NAME}))(?:\+(.+))?")


class Symbol(NamedTuple):
    space: Space
    address: int


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass
class Frame:
    """The shared variables of a block, or the local ones of a thread. In storage they lie side by side."""

    space: Space
    regions: list[bytes] = field(default_factory=list)
    declared_size: int = 0
    storage_size: int = 0

    def place(self, variable: Variable) -> Symbol:
        if variable.is_extern and self.space == Space.SHARED:
            return Symbol(self.space, DYNAMIC_SHARED_ADDRESS)
        address = DYNAMIC_SHARED_ADDRESS + SPACING * (1 + len(self.regions))
        if variable.size > SPACING // 2 or address >> 32 or variable.initialiser:
            raise Unsupported(f"{variable.name} is too large for its space, or has an initialiser")
        self.regions.append(REGION.pack(address, variable.size, self.storage_size, self.space, True))
        self.declared_size += variable.size
        self.storage_size += round_up(variable.size, 16)
        return Symbol(self.space, address)


class Statics:
    """A module's .global and .const variables. Their addresses are the same on every device."""

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self.variables = {
            name: each for name, each in variables.items() if each.space != "shared" and not each.is_extern
        }
        self.symbols: dict[str, Symbol] = {}
        address = _MODULE_WINDOW
        for name, each in self.variables.items():
            self.symbols[name] = Symbol(Space.GLOBAL if each.space == "global" else Space.CONSTANT, address)
            address += round_up(each.size, SPACING) + SPACING
        self.initial_bytes = {name: self._initial_bytes(each) for name, each in self.variables.items()}

    def _initial_bytes(self, variable: Variable) -> bytes:
        """What follows them is zeros."""
        values = re.findall(r"[^\s{},]+", variable.initialiser or "")
        width = BITS[variable.type] // 8
        if len(values) * width > variable.size or (variable.initialiser or "").count("{") > 1:
            raise Unsupported(f"the initialiser of {variable.name} is nested, or too long")
        return b"".join(self._value(text, variable.type).to_bytes(width, "little") for text in values)

    def _value(self, text: str, type: str) -> int:
        if not (pointer := _POINTER.fullmatch(text)):
            return literal(text, type)
        if (name := pointer[1] or pointer[2]) not in self.symbols or BITS[type] != 64:
            raise Unsupported(f"an initialiser cannot hold the address of {name}")
        return self.symbols[name].address + integer(pointer[3] or "0")
