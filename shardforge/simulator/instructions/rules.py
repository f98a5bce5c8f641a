"""A rule is a pattern of mnemonics, and a function that emits the engine's operations for one instruction."""

import functools
import re
from collections.abc import Callable
from typing import Concatenate, TypeAlias, TypeVar

from shardforge.simulator.code import Code
from shardforge.simulator.errors import Unsupported
from shardforge.simulator.syntax import split_operands

Operands: TypeAlias = list[str]
Rule: TypeAlias = Callable[Concatenate[Code, Operands, ...], None]
_Rule = TypeVar("_Rule", bound=Rule)

_RULES: list[tuple[str, list[str], Rule]] = []


def rule(names: str, modifiers: str = "") -> Callable[[_Rule], _Rule]:
    """`names` are the mnemonic's first words, between bars, and `modifiers` is a pattern for all the rest of it.

    The function gets the code, the operands, the name, and the pattern's groups; one that is absent is empty.
    """

    def register(function: _Rule) -> _Rule:
        _RULES.append((modifiers, names.split("|"), function))
        return function

    return register


def decode_instruction(code: Code, mnemonic: str, operands: str) -> None:
    function, groups = _rule_for(mnemonic)
    function(code, split_operands(operands), *groups)


@functools.cache
def _rule_for(mnemonic: str) -> tuple[Rule, tuple[str, ...]]:
    name = mnemonic.partition(".")[0]
    for modifiers, names, function in _RULES:
        if name in names and (match := re.fullmatch(modifiers, mnemonic[len(name) :])):
            return function, (name, *match.groups(""))
    raise Unsupported(f"unknown instruction {mnemonic}")


def exactly(count: int, operands: Operands) -> Operands:
    if len(operands) != count:
        raise Unsupported(f"the count of operands is {len(operands)}, where the simulator knows {count}")
    return operands


def typed(code: Code, operands: Operands, target: str, *sources: str) -> list[int]:
    """The rows of a target and its sources, which have the given types."""
    first, *rest = exactly(1 + len(sources), operands)
    return [code.target(first, target), *map(code.source, rest, sources)]
