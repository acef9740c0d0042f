"""The peers that compile a whole formula ahead of its calls: `torch.compile`, OpenVINO and LiteRT."""

import functools
import sys

import numpy as np

from benchmarks import peers
from benchmarks.peers import expressions
from benchmarks.timing import Form, Unsupported

OPENVINO_TYPES = {"float16": "f16", "bfloat16": "bf16"}


def torch_compile(function):
    """Inductor's code for the very shapes of the first call. It takes seconds, so a case has only one such form."""
    torch = peers.load_torch()
    torch.compiler.reset()  # or the earlier cases would count towards its limit on compiling again
    # With more compiling threads, it starts processes that take the cores from whoever is timed next.
    return torch.compile(function, fullgraph=True, dynamic=False, options={"compile_threads": 1})


def torch_compile_form(function, tensors):
    return Form(functools.partial(torch_compile(function), *tensors), peers.from_torch)


@functools.cache
def load_openvino():
    # Importing it reports to Google Analytics and writes to the home folder. Where the package that does so cannot
    # be imported, OpenVINO takes a stub in its place. Only recent versions have a variable to opt out with.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino, openvino.Core()


def openvino_runtimes(dtype):
    """`openvino_form` at each precision that suits inputs of this type. Its default may be bfloat16 for any."""
    precisions = dict.fromkeys(["f32", OPENVINO_TYPES.get(dtype.name, "f32")])
    return [functools.partial(openvino_form, precision=precision) for precision in precisions]


def openvino_form(text, arrays, dtype, out=None, constants=None, precision="f32"):
    """A request on the arrays' own memory. Without `out`, it keeps one result and overwrites it."""
    if dtype == np.float64:
        raise Unsupported("it computes float64 in float32")
    openvino, core = load_openvino()

    def shared(array):
        if array.dtype.name == "bfloat16":
            return openvino.Tensor(array.view(np.float16), openvino.Shape(array.shape), openvino.Type.bf16)
        return openvino.Tensor(array, shared_memory=True)

    arrays = {name: array for name, array in arrays.items() if name in expressions.variables_of(text)}
    # It shares no memory that is read-only.
    arrays = {name: array if array.flags.writeable else array.copy() for name, array in arrays.items()}
    settings = {"PERFORMANCE_HINT": "LATENCY", "NUM_STREAMS": 1, "INFERENCE_PRECISION_HINT": precision}
    settings |= {"INFERENCE_NUM_THREADS": peers.thread_count(), "ENABLE_HYPER_THREADING": True}
    settings["ENABLE_CPU_PINNING"] = False  # as for every other contestant
    model = core.read_model(expressions.as_onnx(text, arrays, dtype, constants or {}))
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    for name, array in arrays.items():
        request.set_tensor(name, shared(array))
    if out is not None:
        request.set_output_tensor(shared(out))

    def read(_, alive=(arrays, out)):  # the request does not keep them
        result = request.get_output_tensor()
        is_bfloat16 = result.element_type == openvino.Type.bf16
        return result.data.view("bfloat16") if is_bfloat16 else result.data

    # The binding beneath `infer` spares it a look at each input. The flags share the result and decode no strings.
    return Form(functools.partial(super(type(request), request).infer, {}, True, False), read)


def litert_form(*arguments, **keywords):
    from benchmarks.peers import litert

    return litert.form(*arguments, **keywords)
