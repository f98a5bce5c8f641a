"""A device's global memory."""

import bisect
import itertools
import mmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardforge.simulator.errors import FaultKind, SimulatorFault
from shardforge.simulator.interface import JUNK, REGION, Space
from shardforge.simulator.layout import SPACING, Statics, round_up

_GAP = 16 * SPACING
_LARGEST_FILLED = 64 << 20
_MAP_NORESERVE = 0x4000

# Each device's addresses start somewhere else, so that another device's pointer is out of bounds.
_WINDOWS = itertools.cycle(range(1 << 48, 1 << 63, 1 << 48))


class _Allocation(NamedTuple):
    address: int
    content: NDArray[np.uint8]
    pointer: int

    def region(self, address: int, size: int, writable: bool) -> bytes:
        return REGION.pack(address, size, self.pointer + address - self.address, Space.GLOBAL, writable)


class Memory:
    """An address is never used twice, so a pointer to freed memory stays out of bounds."""

    def __init__(self) -> None:
        self._next = next(_WINDOWS)
        self._addresses: list[int] = []
        self._allocations: dict[int, _Allocation] = {}

    def allocate(self, size: int) -> int:
        if size < 0:
            raise ValueError(f"cannot allocate {size} bytes")
        address = self._next
        self._allocations[address] = _backed(address, size, JUNK)
        self._addresses.append(address)
        self._next += round_up(size, SPACING) + _GAP
        return address

    def free(self, address: int) -> None:
        if self._allocations.pop(address, None) is None:
            raise SimulatorFault(FaultKind.OUT_OF_BOUNDS, f"no allocation starts at {address:#x}", address=address)
        del self._addresses[bisect.bisect_left(self._addresses, address)]

    def view(self, address: int, size: int) -> NDArray[np.uint8]:
        allocation = self._holder(address, size)
        return allocation.content[address - allocation.address :][:size]

    def region(self, address: int, size: int, writable: bool) -> bytes:
        return self._holder(address, size).region(address, size, writable)

    def all_regions(self) -> list[bytes]:
        return [each.region(each.address, len(each.content), True) for each in self._allocations.values()]

    def _holder(self, address: int, size: int) -> _Allocation:
        if place := bisect.bisect_right(self._addresses, address):
            allocation = self._allocations[self._addresses[place - 1]]
            if 0 <= size <= allocation.address + len(allocation.content) - address:
                return allocation
        detail = f"the {size} bytes at {address:#x} are not within an allocation of this device"
        raise SimulatorFault(FaultKind.OUT_OF_BOUNDS, detail, address=address)


class LoadedStatics:
    """One device's copy of a module's variables."""

    def __init__(self, statics: Statics) -> None:
        self._allocations, self.regions = [], []
        for name, (space, address) in statics.symbols.items():
            size, initial = statics.variables[name].size, statics.initial_bytes[name]
            self._allocations.append(allocation := _backed(address, size, 0))
            allocation.content[: len(initial)] = np.frombuffer(initial, np.uint8)
            self.regions.append(allocation.region(address, size, space == Space.GLOBAL))


def _backed(address: int, size: int, fill: int) -> _Allocation:
    """A large allocation holds zeros, and takes only the pages that are touched."""
    if size <= _LARGEST_FILLED:
        content = np.full(size, fill, np.uint8)
    else:
        try:
            content = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot allocate {size} bytes of simulated device memory") from None
    return _Allocation(address, content, content.ctypes.data)
