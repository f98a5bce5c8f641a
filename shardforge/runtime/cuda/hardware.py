"""What the two drivers of real GPUs share. What PyCUDA cannot do, both do through ctypes."""

import ctypes
import functools
from collections.abc import Sequence

from shardforge.runtime.cuda import nccl
from shardforge.runtime.cuda.driver import Device, Driver, DriverError, Links, Location

DEFAULT_SHARED_BYTES = 48 * 1024
"""A kernel that wants more must ask for it."""

_OLDEST_VERSION = 13000
_CONTEXT, _MEMORY_TYPE, _ORDINAL = 1, 2, 9
_HOST_MEMORY = 1


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(text))
        raise DriverError(f"{name} failed with {text.value.decode() if text.value else status}")


def unavailable(reason: str) -> DriverError:
    how = 'driver="simulator", or --driver simulator on the command line'
    return DriverError(f"{reason}. To run the artifact without a GPU, use the simulator: {how}")


def start_driver() -> None:
    """Raises unless there is a driver that can run the kernels, and a GPU."""
    try:
        _call("cuInit", 0)
    except OSError:
        raise unavailable("this machine has no CUDA driver: libcuda.so.1 is not found") from None
    except DriverError as error:
        raise unavailable(f"the CUDA driver has no GPU to offer: {error}") from None
    _call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
    if version.value < _OLDEST_VERSION:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        raise unavailable(f"the driver is for CUDA {found}, and the kernels need 13.0 (driver 580) or later")


class HardwareDevice(Device):
    address_space: int
    """The handle of its context."""

    @property
    def is_primary(self) -> bool:
        return True

    def locate(self, address: int) -> Location | None:
        kinds, values = (_CONTEXT, _MEMORY_TYPE, _ORDINAL), (ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_int())
        places = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        with self.current():
            _call(
                "cuPointerGetAttributes",
                len(kinds),
                (ctypes.c_int * len(kinds))(*kinds),
                places,
                ctypes.c_uint64(address),
            )
        context, memory_type, ordinal = (each.value for each in values)
        return Location(ordinal or 0, context) if memory_type and memory_type != _HOST_MEMORY else None

    def wait_for(self, stream: int | None) -> None:
        with self.current():
            if stream is None:
                _call("cuCtxSynchronize")
            else:
                _call("cuStreamSynchronize", ctypes.c_uint64(stream))

    def fetch(self, target: int, peer: "HardwareDevice", source: int, size: int) -> None:
        """PyCUDA's own peer copy ignores the contexts that it is given."""
        with self.current():
            arguments = target, self.address_space, source, peer.address_space, size, self.stream
            _call("cuMemcpyPeerAsync", *map(ctypes.c_uint64, arguments))

    def require_own(self, stream: int) -> None:
        with self.current():
            _call("cuStreamGetCtx", ctypes.c_uint64(stream), ctypes.byref(context := ctypes.c_void_p()))
        if context.value != self.address_space:
            raise ValueError(f"the stream for GPU {self.ordinal} belongs to another GPU or context")


class HardwareDriver(Driver):
    def connect(self, devices: Sequence[HardwareDevice]) -> Links:
        if device := next((each for each in devices if not each.is_primary), None):
            raise DriverError(
                f"NCCL works in primary contexts, and the current one on GPU {device.ordinal} is not; "
                "import pycuda.autoprimaryctx in place of pycuda.autoinit"
            )
        return nccl.Communicators(devices)
