"""LiteRT, for its XNNPACK delegate. The model's flatbuffer is built here from a formula, without TensorFlow.

`Sigmoid(x + b)` becomes four tensors (x, b, their sum, the result) and two operators (ADD, LOGISTIC). Formulas are
those of ONNX Runtime. An ONNX operator that LiteRT lacks is written out in those that it has.
"""

import functools
import math
import os
from contextlib import contextmanager
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.environment import Environment
from ai_edge_litert.options import CpuOptions, Options
from ai_edge_litert.tensor_buffer import TensorBuffer

from benchmarks import data, peers
from benchmarks.peers import expressions
from benchmarks.timing import Form, Unsupported

ELEMENTWISE = {name: name.upper() for name in ("add", "maximum", "minimum", "abs", "sqrt", "exp", "log", "tanh")}
ELEMENTWISE |= {name: name.upper() for name in ("square", "rsqrt", "Relu", "Elu")}
ELEMENTWISE |= {"subtract": "SUB", "multiply": "MUL", "divide": "DIV", "negative": "NEG"}
ELEMENTWISE |= {"Sigmoid": "LOGISTIC", "HardSwish": "HARD_SWISH"}
REDUCTIONS = {"ReduceMax": "REDUCE_MAX", "ReduceMean": "MEAN", "ReduceSum": "SUM"}
CLIPS = {(0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
# Formulas of the arguments, which are named a, b and c, and of the keywords.
WRITTEN_OUT = {
    "clip": "minimum(maximum(a, b), c)",
    "log1p": "log(a + 1)",
    "expm1": "exp(a) - 1",
    "Celu": "Elu(a)",
    "LpNormalization": "a * rsqrt(maximum(ReduceSum(square(a), [-1]), 1e-24))",
    "RMSNormalization": "a * rsqrt(ReduceMean(square(a), [-1]) + epsilon) * b",
    "LayerNormalization": "RMSNormalization(a - ReduceMean(a, [-1]), b, epsilon=1e-5) + c",
}
ONNX_TYPES = {1: np.float32, 2: np.uint8, 10: np.float16}


class Tensor(NamedTuple):
    index: int
    shape: tuple
    dtype: np.dtype


class Graph:
    """A model under construction. An operator that needs more than a table's entry is a method of its name."""

    def __init__(self, dtype):
        self.dtype = dtype  # of the formula's numbers
        self.tensors, self.operators, self.codes, self.buffers = [], [], [], [schema.BufferT()]
        self.known = {}  # so that a repeated part of a formula is computed once

    def tensor(self, shape, dtype, buffer=0):
        index, dtype = len(self.tensors), np.dtype(dtype)
        # XNNPACK knows bytes only as quantised numbers.
        quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0]) if dtype == np.uint8 else None
        code = getattr(schema.TensorType, dtype.name.upper())
        self.tensors.append(schema.TensorT(list(shape), code, buffer, f"t{index}", quantization))
        return Tensor(index, tuple(shape), dtype)

    def constant(self, value):
        """An array keeps its type, and a list is a tensor of indices."""
        value = np.asarray(value, getattr(value, "dtype", np.int32 if isinstance(value, list) else self.dtype))
        self.buffers.append(schema.BufferT(np.frombuffer(value.tobytes(), np.uint8)))
        return self.tensor(value.shape, value.dtype, len(self.buffers) - 1)

    def emit(self, operator, operands, options=None, shape=None, dtype=None):
        inputs = [operand if isinstance(operand, Tensor) else self.constant(operand) for operand in operands]
        shape = np.broadcast_shapes(*(each.shape for each in inputs)) if shape is None else shape
        result, code = self.tensor(shape, dtype or inputs[0].dtype), getattr(schema.BuiltinOperator, operator)
        self.codes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))  # the older field has one byte
        kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T")) if options else 0
        indices = [each.index for each in inputs]
        self.operators.append(schema.OperatorT(len(self.codes) - 1, indices, [result.index], kind, options))
        return result

    def evaluate(self, node, variables):
        if not isinstance(node, expressions.Call):
            return variables[node] if isinstance(node, str) else node
        arguments = [self.evaluate(argument, variables) for argument in node.arguments]
        if (key := repr((node.name, arguments, node.keywords))) not in self.known:
            self.known[key] = self.apply(node.name, arguments, node.keywords)
        return self.known[key]

    def apply(self, name, arguments, keywords):
        if name == "clip" and tuple(arguments[1:]) in CLIPS:
            return self.emit(CLIPS[tuple(arguments[1:])], arguments[:1])
        if name in ELEMENTWISE:
            return self.emit(ELEMENTWISE[name], arguments)
        if name in REDUCTIONS:
            return self.reduce(REDUCTIONS[name], *arguments, **keywords)
        if name in WRITTEN_OUT:
            return self.evaluate(expressions.parse(WRITTEN_OUT[name]), dict(zip("abc", arguments)) | keywords)
        if hasattr(self, name):
            return getattr(self, name)(*arguments, **keywords)
        raise Unsupported(f"XNNPACK has no {name}")

    def reduce(self, operator, x, axes=None, keepdims=1):
        axes = [axis % len(x.shape) for axis in axes or range(len(x.shape))]
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
        return self.emit(operator, [x, axes], schema.ReducerOptionsT(bool(keepdims)), shape)

    def Gelu(self, x, approximate="none"):
        return self.emit("GELU", [x], schema.GeluOptionsT(approximate == "tanh"))

    def LeakyRelu(self, x, slope=0.01):
        return self.emit("LEAKY_RELU", [x], schema.LeakyReluOptionsT(slope))

    PRelu = LeakyRelu

    def Softmax(self, x):
        return self.emit("SOFTMAX", [x], schema.SoftmaxOptionsT(beta=1.0))

    def Cast(self, x, to):
        if x.dtype == ONNX_TYPES[to]:
            return x
        return self.emit("DEQUANTIZE" if x.dtype == np.uint8 else "CAST", [x], dtype=ONNX_TYPES[to])

    def Reshape(self, x, shape):
        shape = [math.prod(x.shape) // -math.prod(shape) if size == -1 else size for size in shape]
        return self.emit("RESHAPE", [x, shape], shape=shape)

    def Unsqueeze(self, x, axes):
        return self.Reshape(x, [*x.shape[: axes[0]], 1, *x.shape[axes[0] :]])

    def Transpose(self, x, perm):
        return self.emit("TRANSPOSE", [x, perm], shape=[x.shape[axis] for axis in perm])

    def Slice(self, x, starts, ends, axes, steps=None):
        if steps:
            raise Unsupported("XNNPACK has no slice with a step")
        (axis,), offsets, shape = axes, [0] * len(x.shape), list(x.shape)
        kept = range(shape[axis])[starts[0] : ends[0]]
        offsets[axis], shape[axis] = kept.start, len(kept)
        return self.emit("SLICE", [x, offsets, shape], shape=shape)

    def serialise(self, inputs, output):
        subgraph = schema.SubGraphT(self.tensors, [each.index for each in inputs], [output.index], self.operators)
        builder = flatbuffers.Builder()
        builder.Finish(schema.ModelT(3, self.codes, [subgraph], buffers=self.buffers).Pack(builder), b"TFL3")
        return bytes(builder.Output())


@contextmanager
def without_log():
    """LiteRT writes lines of information to stderr for every model, and has no switch for that in Python."""
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@functools.cache
def environment():
    return Environment.create()


def compile_model(text, types, dtype, constants):
    """The model and its result's tensor, from the shape and type of each input."""
    graph = Graph(dtype)
    inputs = {name: graph.tensor(*shape_and_type) for name, shape_and_type in types.items()}
    result = graph.evaluate(expressions.parse(text), inputs | constants)
    options = Options(cpu_options=CpuOptions(num_threads=peers.thread_count()))
    model = graph.serialise(inputs.values(), result)
    return CompiledModel.from_buffer(model, environment=environment(), options=options), result


@without_log()
def form(text, arrays, dtype, out=None, constants=None):
    """A model on inputs that LiteRT already holds. Without `out`, it keeps one result and overwrites it."""
    arrays = {name: array for name, array in arrays.items() if name in expressions.variables_of(text)}
    if lacking := {array.dtype.name for array in arrays.values()} & {"float64", "int16"}:
        raise Unsupported(f"it has no buffers of {min(lacking)}")
    types = {name: (array.shape, array.dtype) for name, array in arrays.items()}
    # The cast of a small int64 mask is the only step that may be left to LiteRT's own kernels.
    already_cast = {name: (shape, dtype if kind == np.int64 else kind) for name, (shape, kind) in types.items()}
    if not compile_model(text, already_cast, dtype, constants or {})[0].is_fully_accelerated():
        raise Unsupported("XNNPACK lacks an operator in this type")

    model, result = compile_model(text, types, dtype, constants or {})
    sources = model.create_input_buffers(0)  # an input on NumPy's memory could have only one axis
    for source, array in zip(sources, arrays.values()):
        source.write(array)
    out = data.empty(result.shape, result.dtype) if out is None else out
    target = TensorBuffer.create_from_host_memory(out)
    return Form(functools.partial(model.run_by_index, 0, sources, [target]), lambda _: out)
