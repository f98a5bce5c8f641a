"""How each engine runs a workload. Each imports its library itself, so a process holds only one."""

from collections.abc import Callable

from benchmarks.workloads import Array, Workload

Run = Callable[[], Array]


def shardforge(workload: Workload, threads: int, target: str) -> Run:
    import shardforge

    arrays = workload.arrays()
    program = shardforge.load(shardforge.compile(workload.tvmscript(), target=target), threads=threads)
    function = program["main"].bind(**{name: arrays[name] for name in workload.weights})
    inputs = [arrays[name] for name in workload.inputs]
    return lambda: function(*inputs)


def onnxruntime(workload: Workload, threads: int, _: str) -> Run:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    arrays = workload.arrays()
    graph = helper.make_graph(
        [helper.make_node(op, inputs, [output], **attributes) for op, inputs, output, attributes in workload.onnx],
        "main",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in workload.inputs.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(arrays[name], name) for name in workload.weights],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    inputs = {name: arrays[name] for name in workload.inputs}
    return lambda: session.run(None, inputs)[0]


PEERS = {"ONNX Runtime": onnxruntime}
ENGINES = {"Shardforge": shardforge, **PEERS}
