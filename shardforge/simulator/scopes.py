"""Names and labels, in nested braces."""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from shardforge.simulator.errors import Unsupported

Register = TypeVar("Register")
Other = TypeVar("Other")


class Reference(NamedTuple):
    label: str
    operand: int
    offset: int


@dataclass
class _Scope(Generic[Register, Other]):
    hidden_registers: dict[str, Register | None] = field(default_factory=dict)
    hidden_names: dict[str, Other | None] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    references: list[Reference] = field(default_factory=list)


class Scopes(Generic[Register, Other]):
    """What is visible is in two flat tables, which makes an operand one look-up. A scope remembers what it hides."""

    def __init__(self) -> None:
        self.registers: dict[str, Register] = {}
        self.names: dict[str, Other] = {}
        self._open: list[_Scope[Register, Other]] = [_Scope()]

    def open(self) -> None:
        self._open.append(_Scope())

    def close(self, operands: list[int]) -> None:
        """Fills in the operands that refer to this scope's labels."""
        scope = self._open.pop()
        _restore(self.registers, scope.hidden_registers)
        _restore(self.names, scope.hidden_names)
        for reference in scope.references:
            if reference.label in scope.labels:
                operands[reference.operand] = scope.labels[reference.label]
            else:
                self._open[-1].references.append(reference)

    def unresolved(self) -> list[Reference]:
        return self._open[0].references

    def declare_registers(self, registers: dict[str, Register]) -> None:
        self._open[-1].hidden_registers |= {name: self.registers.get(name) for name in registers}
        self.registers |= registers

    def declare(self, name: str, meaning: Other) -> None:
        self._open[-1].hidden_names.setdefault(name, self.names.get(name))
        self.names[name] = meaning

    def mark(self, label: str, pc: int) -> None:
        if label in self._open[-1].labels:
            raise Unsupported(f"the label {label} is defined twice")
        self._open[-1].labels[label] = pc

    def refer(self, label: str, operand: int, offset: int) -> None:
        self._open[-1].references.append(Reference(label, operand, offset))


def _restore(table: dict[str, Other], hidden: dict[str, Other | None]) -> None:
    for name, meaning in hidden.items():
        if meaning is None:
            del table[name]
        else:
            table[name] = meaning
