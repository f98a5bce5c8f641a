"""The transport that runs each rank in a process of its own."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from mpi4py import MPI

from shardforge.runtime.arrays import Array, allocate
from shardforge.runtime.processes import Processes
from shardforge.runtime.transport import Shape, Transport

T = TypeVar("T")


class _Message(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_int64))

    def view(self) -> memoryview:
        return memoryview(cast(bytearray, MPI.buffer.fromaddress(self.data, self.bytes)))


_Messages: TypeAlias = "ctypes._Pointer[_Message]"
_Deliver = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(_Message), ctypes.POINTER(_Message)
)


class _Table(ctypes.Structure):
    """`shardforge_transport` of model.h."""

    _fields_ = (("state", ctypes.c_void_p), ("rank", ctypes.c_int64), ("ranks", ctypes.c_int64), ("deliver", _Deliver))


class _NativeError(Exception):
    """The message of a check in compiled code, on its way to the compiled code of the other processes."""


class MpiTransport(Transport):
    def __init__(self, communicator: MPI.Intracomm) -> None:
        self._processes = processes = Processes(communicator)
        self.process, self.processes = processes.rank, processes.count
        self._table = _Table(None, processes.rank, processes.count, _Deliver(self._deliver))
        self._lock = threading.RLock()
        self._failure: BaseException | None = None
        """What the innermost `together` will raise. Once it is set, every process knows it."""
        self._message = ctypes.create_string_buffer(b"")
        self._is_interrupted = False
        self._machines = processes.gather((MPI.Get_processor_name(), os.sched_getaffinity(0)))

    def default_threads(self) -> int:
        machine, cores = self._machines[self.process]
        sharers = sum(name == machine and not cores.isdisjoint(others) for name, others in self._machines)
        return max(1, len(cores) // sharers)

    def refusal(self, function: str, count: int) -> str | None:
        if count == self.processes:
            return None
        return (
            f"{function} has {count} rank{'s' * (count != 1)}, but MPI has {self.processes} "
            f"process{'es' * (self.processes != 1)}; start it with mpiexec -n {count}, or compile it for another mesh"
        )

    def local_ranks(self, count: int) -> Sequence[int]:
        return [self.process]

    def connect(self, library: ctypes.CDLL, context: int) -> None:
        library.shardforge_connect(ctypes.c_void_p(context), ctypes.byref(self._table))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._lock, self._deferring_interrupts():
            try:
                yield
                self._require("return")
            except BaseException as error:
                failure = self._failure or self._meet("fail", error)
                if failure is error or isinstance(failure, _NativeError):
                    raise
                assert failure is not None
                raise failure from None
            finally:
                self._failure = None

    def agree(self, action: str, sizes: Mapping[str, int]) -> None:
        values = ", ".join(f"{name} = {value}" for name, value in sorted(sizes.items()))
        self._require(f"{action} with {values}" if values else action)

    def collect(self, local: Sequence[T]) -> Sequence[T]:
        self._require("compare sizes")
        return self._processes.gather(local[0])

    def fetch(self, local: Sequence[Array], shapes: Mapping[int, Shape], dtype: np.dtype[Any]) -> Mapping[int, Array]:
        shards = {rank: local[0] if rank == self.process else allocate(shape, dtype) for rank, shape in shapes.items()}
        blocks = {rank: shard.reshape(-1).view(np.uint8).data for rank, shard in shards.items()}
        self._require("gather a result")
        self._processes.broadcast(blocks)
        return shards

    def _meet(self, step: str, error: BaseException | None = None) -> BaseException | None:
        if self._is_interrupted:
            self._is_interrupted, error = False, KeyboardInterrupt()
        self._failure = self._failure or self._processes.meet(step, error)
        return self._failure

    def _require(self, step: str) -> None:
        if failure := self._meet(step):
            raise failure

    def _deliver(self, _: int | None, message: bytes | None, sends: _Messages, receives: _Messages) -> int | None:
        """ctypes would drop an exception, so one goes to native code as a message, and `together` raises it later."""
        error: BaseException | None = None if message is None else _NativeError(message.decode(errors="replace"))
        try:
            outgoing, incoming = self._views(sends), self._views(receives)
        except BaseException as caught:
            error = caught
        if failure := self._meet("run a collective" if sends else "end the call", error):
            self._message = ctypes.create_string_buffer((str(failure) or repr(failure)).encode(errors="replace"))
            return ctypes.addressof(self._message)
        self._processes.exchange(outgoing, incoming)
        return None

    def _views(self, messages: _Messages) -> dict[int, memoryview]:
        by_rank = enumerate(messages[: self.processes] if messages else ())
        return {rank: each.view() for rank, each in by_rank if each.bytes}

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Holds Ctrl-C until the next meeting. Python would raise it on entering `_deliver`, where it would be lost."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "_is_interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            is_late, self._is_interrupted = self._is_interrupted, False
        if is_late:
            raise KeyboardInterrupt


_TRANSPORT_KEY = MPI.Comm.Create_keyval()


def transport_over(communicator: MPI.Intracomm = MPI.COMM_WORLD) -> Transport:
    """All programs on a communicator share one transport, so a process in the wrong one still meets the rest."""
    if not isinstance(communicator, MPI.Intracomm) or communicator == MPI.COMM_NULL:
        raise ValueError("transport must be an intracommunicator that this process is part of")
    transport = communicator.Get_attr(_TRANSPORT_KEY)
    if not isinstance(transport, MpiTransport):
        communicator.Set_attr(_TRANSPORT_KEY, transport := MpiTransport(communicator))
    return transport
