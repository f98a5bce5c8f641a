"""Orders a function's basic blocks so that lanes which part at a branch come together again.

The scheduler runs the lowest address first. That makes lanes wait at a join only if the join lies after all the paths
to it, and a loop's exits after the loop. NVRTC does not always lay code out so.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardforge.simulator.code import Code, Instruction


class _Block(NamedTuple):
    """It is known by the address at which it starts, and so are its successors."""

    instructions: list[Instruction]
    jump: int | None
    fallthrough: int | None


def order_blocks(code: Code, entry: int) -> None:
    """The function is the last in `code`, and starts at `entry`, as it will afterwards."""
    blocks, branch = _split(code, entry), code.operations["bra"]
    successors = {
        start: [each for each in (block.jump, block.fallthrough) if each is not None] for start, block in blocks.items()
    }
    order = _loops_together(_reverse_postorder(entry, successors), successors)

    del code.instructions[entry:]
    moved = {}
    for start, following in itertools.zip_longest(order, order[1:]):
        moved[start], block = code.pc, blocks[start]
        code.instructions += block.instructions
        if block.fallthrough is not None and block.fallthrough != following:
            *_, offset = block.instructions[-1]
            code.begin(offset)
            code.emit("bra", block.fallthrough)
    for operation, _, operand, _ in code.instructions[entry:]:
        if operation == branch:
            code.operands[operand] = moved[code.operands[operand]]


def _split(code: Code, entry: int) -> dict[int, _Block]:
    branch = code.operations["bra"]
    endings = {code.operations[name] for name in ("bra", "return", "exit", "trap")}
    starts = {entry}
    for after, (operation, _, operand, _) in enumerate(code.instructions[entry:], entry + 1):
        if operation in endings:
            starts |= {after, code.operands[operand]} if operation == branch else {after}
    blocks = {}
    for start, end in itertools.pairwise(sorted(starts)):
        operation, guard, operand, _ = code.instructions[end - 1]
        jump = code.operands[operand] if operation == branch else None
        blocks[start] = _Block(code.instructions[start:end], jump, end if guard or operation not in endings else None)
    return blocks


def _reverse_postorder(entry: int, successors: Mapping[int, Sequence[int]]) -> list[int]:
    finished, seen = [], {entry}
    path: list[tuple[int, Iterator[int]]] = [(entry, iter(successors[entry]))]
    while path:
        block = next((each for each in path[-1][1] if each not in seen), None)
        if block is None:
            finished.append(path.pop()[0])
        else:
            seen.add(block)
            path.append((block, iter(successors[block])))
    return finished[::-1]


def _loops_together(order: list[int], successors: Mapping[int, Sequence[int]]) -> list[int]:
    """Kosaraju's components of a reverse postorder. In each, the head comes first, and the rest is ordered likewise."""
    rank = {block: place for place, block in enumerate(order)}
    predecessors: dict[int, list[int]] = {block: [] for block in order}
    for block in order:
        for successor in filter(rank.__contains__, successors[block]):
            predecessors[successor].append(block)
    result, placed = [], set()
    for head in order:
        if head in placed:
            continue
        component = [head]
        placed.add(head)
        for block in component:
            component += (fresh := [each for each in dict.fromkeys(predecessors[block]) if each not in placed])
            placed.update(fresh)
        result.append(head)
        if body := sorted(component[1:], key=rank.__getitem__):
            result += _loops_together(body, successors)
    return result
