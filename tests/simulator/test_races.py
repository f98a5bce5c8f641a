"""Random accesses and barriers, against a plain model that keeps a vector clock for each thread."""

import random

import pytest

from shardforge.simulator import Device, FaultKind, SimulatorFault
from tests.simulator.assembly import kernel_of

THREADS = (0, 1, 2, 32, 33)
WARPS = ((0, 1, 2), (32, 33))
PROLOGUE = """.shared .align 8 .b8 cells[8]; .reg .b32 t, v; .reg .b64 w; .reg .pred p;
mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; @p st.shared.u64 [cells], 0; bar.sync 0;"""
ACCESSES = {
    "ld.shared.u32 v, [cells]": ("read", {0}),
    "ld.shared.u32 v, [cells+4]": ("read", {1}),
    "ld.shared.u64 w, [cells]": ("read", {0, 1}),
    "st.shared.u32 [cells], t": ("write", {0}),
    "st.shared.u64 [cells], 1": ("write", {0, 1}),
    "atom.shared.add.u32 v, [cells], 1": ("atomic", {0}),
}


def random_program(seed, partial_barriers):
    """Its text, and whether it has a race."""
    chance, lines, history, races = random.Random(seed), [PROLOGUE], [], False
    follows = {thread: set() for thread in THREADS}
    for _ in range(chance.randint(3, 9)):
        if chance.random() < 0.45:
            text, thread = chance.choice([*ACCESSES]), chance.choice(THREADS[: chance.choice([3, 5])])
            kind, cells = ACCESSES[text]
            for number, (other_kind, other_cells) in enumerate(history):
                races |= bool(
                    cells & other_cells and not kind == other_kind != "write" and number not in follows[thread]
                )
            follows[thread].add(len(history))
            history.append((kind, cells))
            lines.append(f"setp.eq.u32 p, t, {thread}; @p {text};")
            continue
        group = chance.choice([THREADS, *WARPS, *([(0, 1), (1, 2), (0, 2)] if partial_barriers else [])])
        known = set().union(*(follows[thread] for thread in group))
        follows |= {thread: set(known) for thread in group}
        if group == THREADS:
            lines.append("bar.sync 0;")
        elif group in WARPS:
            lines.append(f"setp.eq.u32 p, %warpid, {group[0] // 32}; @p bar.warp.sync -1;")
        else:
            lines.append("setp.eq.u32 p, t, {}; setp.eq.or.u32 p, t, {}, p;".format(*group))
            lines.append(f"@p bar.warp.sync {sum(1 << lane for lane in group)};")
    return "\n".join(lines), races


@pytest.mark.parametrize("partial_barriers", [False, True])
def test_just_the_programs_with_a_race_are_accused(partial_barriers):
    device, verdicts = Device(), []
    for seed in range(1500):
        text, races = random_program(seed, partial_barriers)
        try:
            device.launch(kernel_of(text), 2, 34, 0, [])
            kind = None
        except SimulatorFault as fault:
            kind = fault.kind
        assert kind == (FaultKind.RACE if races else None), text
        verdicts.append(races)
    assert 300 < sum(verdicts) < 1200
