"""Prints the simulator's speed: `python -m tests.simulator.timings`."""

import time
import timeit

import numpy as np

from shardforge.simulator import Device, Module
from tests.simulator.running import upload
from tests.simulator.test_cutlass import half_gemm_ptx, shared_bytes
from tests.simulator.test_kernels import workload


def main():
    device, random, text = Device(), np.random.default_rng(0), half_gemm_ptx()
    cutlass = Module(text)
    halves = [upload(device, random.normal(size=512 * 512).astype(np.float16)) for _ in range(4)]
    out, a, b = (upload(device, random.normal(size=1 << 20).astype(np.float32)) for _ in range(3))

    def launching(*arguments):
        return lambda: device.launch(*arguments)

    cases = {
        f"Decode {text.count(chr(10))} lines": lambda: Module(text).kernel("matmul"),
        "512³ float16 GEMM": launching(
            cutlass.kernel("matmul"), (4, 4), 128, shared_bytes(cutlass), halves + [512] * 3
        ),
        "256³ float32 GEMM": launching(workload("matmul"), (4, 4), 256, 0, [out, a, b, 256, 256]),
        "Softmax of 1024 by 1024": launching(workload("softmax"), 1024, 256, 0, [out, a, 1024]),
        "Elementwise, 2^20 threads": launching(workload("add_one"), 4096, 256, 0, [out, a, 1 << 20]),
        "Elementwise, 128 threads": launching(workload("add_one"), 1, 128, 0, [out, a, 128]),
    }
    for name, case in cases.items():
        seconds = min(timeit.repeat(case, timer=time.thread_time, number=1, repeat=20))
        print(f"{name:28}{1000 * seconds:8.3f} ms")


if __name__ == "__main__":
    main()
