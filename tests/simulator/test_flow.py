"""However a function's blocks lie in the text, each lane takes its own path, and the lanes come together again."""

import random

import numpy as np
import pytest

from tests.simulator.assembly import evaluate

LANE = np.arange(32, dtype=np.uint32)

# A loop of a's low two bits, and in it a choice whose one arm holds another loop. Then the lanes that are together.
NESTED = [
    "outer: and.b32 t, a, 4; setp.eq.u32 p, t, 0; mov.u32 j, 0; @p bra short; bra inner;",
    "short: add.u32 n, n, 100; bra latch;",
    "inner: add.u32 n, n, 1; add.u32 j, j, 8; setp.gt.u32 p, j, a; @p bra latch; bra inner;",
    "latch: activemask.b32 t; popc.b32 t, t; mad.lo.u32 n, t, 1000, n; bra again;",
    "again: add.u32 i, i, 1; and.b32 t, a, 3; setp.gt.u32 p, i, t; @p bra after; bra outer;",
    "after: activemask.b32 t; setp.eq.u32 p, t, -1; selp.u32 d, n, 0, p; bra end;",
]


@pytest.mark.parametrize("seed", range(20))
def test_lanes_meet_at_every_join(seed):
    blocks = " ".join(random.Random(seed).sample(NESTED, len(NESTED)))
    text = f".reg .b32 i, j, n, t; mov.u32 i, 0; mov.u32 n, 0; bra outer; {blocks} end: mov.u32 t, 0"
    turns = [[(a // 8 + 1 if a & 4 else 100) + 1000 * (32 - 8 * i) for i in range(a % 4 + 1)] for a in range(32)]
    assert evaluate(text, np.uint32, LANE).tolist() == [*map(sum, turns)]


@pytest.mark.parametrize("seed", range(30))
def test_any_graph_keeps_its_meaning(seed):
    """Irreducible ones too. Each block mixes its number into d, jumps by a bit of d, and may fall through."""
    chance = random.Random(seed)
    graph = [(chance.randrange(8), chance.choice([None, chance.randrange(8)])) for _ in range(8)]
    text = ".reg .b32 n, t; mov.u32 n, 0; mov.u32 d, a;"
    for number, (taken, otherwise) in enumerate(graph):
        text += f"B{number}: add.u32 n, n, 1; setp.gt.u32 p, n, 20; @p bra end; mad.lo.u32 d, d, 37, {number};"
        text += f"and.b32 t, d, 16; setp.ne.u32 p, t, 0; @p bra B{taken};"
        text += "" if otherwise is None else f"bra B{otherwise};"

    def follow(d):
        number = 0
        for _ in range(20):
            if number < len(graph):
                d, (taken, otherwise) = (37 * d + number) % 2**32, graph[number]
                number = taken if d & 16 else number + 1 if otherwise is None else otherwise
        return d

    assert evaluate(f"{text} end: mov.u32 t, 0", np.uint32, LANE).tolist() == [*map(follow, range(32))]
