"""How each engine runs a workload. Each imports its library itself, so a process holds only one."""

from collections.abc import Callable

from benchmarks.models import Model
from benchmarks.workloads import Array, Workload

Run = Callable[[], Array]


def shardforge(workload: Workload | Model, threads: int, target: str) -> Run:
    import shardforge

    (source, weights), arguments = workload.module(), workload.arguments()
    function = shardforge.load(shardforge.compile(source, target=target), threads=threads)["main"].bind(**weights)
    return lambda: function(**arguments)


def onnxruntime(workload: Workload | Model, threads: int, _: str) -> Run:
    import onnxruntime

    options, arguments = onnxruntime.SessionOptions(), workload.arguments()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(workload.onnx_model(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, arguments)[0]


PEERS = {"ONNX Runtime": onnxruntime}
ENGINES = {"Shardforge": shardforge, **PEERS}
