"""The counts, on accesses whose cost follows from the definitions in the manual."""

import numpy as np
import pytest

from shardforge.simulator import Counts
from tests.simulator.assembly import kernel_of
from tests.simulator.running import launch

LANE = np.arange(32)
STORES = {1: "u8 [{}], 0", 2: "u16 [{}], 0", 4: "u32 [{}], 0", 8: "u64 [{}], 0", 16: "v2.u64 [{}], {{0, 0}}"}
LOADS = {1: "u8 w", 2: "u16 w", 4: "u32 w", 8: "u64 w", 16: "v2.u64 {w, _}"}


def counts_of(access, offsets):
    """What one access adds. Each lane has `offset`, `global` and `shared`, and all the shared memory is written."""

    def run(text):
        body = f""".shared .align 16 .b8 tile[4096]; .reg .b32 t, shared, f<4>; .reg .b64 offset, global, w;
        mov.u32 t, %tid.x; ld.param.u64 w, [offsets]; mad.wide.u32 w, t, 8, w; ld.global.u64 offset, [w];
        ld.param.u64 global, [memory]; add.u64 global, global, offset; mad.lo.u32 shared, t, 16, tile;
        {"".join(f"st.shared.v2.u64 [shared+{512 * i}], {{0, 0}};" for i in range(8))} bar.sync 0;
        cvt.u32.u64 shared, offset; add.u32 shared, shared, tile; {text};"""
        kernel = kernel_of(body, ".param .u64 offsets, .param .u64 memory")
        return launch(kernel, 1, 32, offsets.astype(np.int64), np.zeros(8192, np.uint8))

    assert run("") == Counts(global_accesses=1, shared_accesses=8)
    total = run(access)
    return Counts(
        total.global_accesses - 1, total.uncoalesced_accesses, total.shared_accesses - 8, total.bank_conflicts
    )


@pytest.mark.parametrize(
    ("size", "elements", "uncoalesced"),
    [
        (4, LANE, 0),
        (4, LANE + 3, 0),
        (4, LANE[::-1], 0),
        (4, LANE * 0, 0),
        (1, LANE + 7, 0),
        (16, LANE, 0),
        (16, LANE // 4 * 64 + LANE % 4, 0),
        (4, LANE * 2, 1),
        (4, LANE * 64, 1),
        (4, LANE // 8 * 64, 1),
        (16, LANE * 2, 1),
    ],
)
def test_coalescing(size, elements, uncoalesced):
    for access in (f"ld.global.{LOADS[size]}, [global]", f"st.{STORES[size].format('global')}"):
        assert counts_of(access, elements * size) == Counts(1, uncoalesced, 0, 0)


@pytest.mark.parametrize(
    ("size", "elements", "conflicts"),
    [
        (4, LANE, 0),
        (4, LANE * 0, 0),
        (4, LANE * 33 % 1024, 0),
        (2, LANE, 0),
        (8, LANE, 0),
        (16, LANE, 0),
        (4, LANE * 2, 1),
        (4, LANE * 32, 31),
        (4, LANE // 8 * 32, 3),
        (1, LANE * 128, 31),
        (8, LANE * 2, 2 * 1),
        (16, LANE * 8, 4 * 7),
    ],
)
def test_bank_conflicts(size, elements, conflicts):
    assert counts_of(f"ld.shared.{LOADS[size]}, [shared]", elements * size) == Counts(0, 0, 1, conflicts)


@pytest.mark.parametrize(("pitch", "conflicts"), [(16, 0), (64, 2 * 3), (80, 0), (128, 2 * 7)])
def test_each_matrix_of_ldmatrix_is_a_phase(pitch, conflicts):
    access = "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {f0, f1}, [shared]"
    assert counts_of(access, LANE * pitch) == Counts(0, 0, 1, conflicts)


def test_a_copy_is_an_access_to_each_memory():
    access = "cp.async.cg.shared.global [shared], [global], 16; cp.async.wait_all"
    assert counts_of(access, LANE * 32) == Counts(1, 1, 1, 4)


def test_counts_add_up():
    assert sum([Counts(1, 2, 3, 4), Counts(10, 20, 30, 40)], Counts()) == Counts(11, 22, 33, 44)
