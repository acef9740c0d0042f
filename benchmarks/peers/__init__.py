"""How each library is set up and called. A library is imported only when it is about to run."""

import functools
import os
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

import actkit
from benchmarks import data
from benchmarks.peers import expressions
from benchmarks.timing import Form, Unsupported

# Everything that LLVM may do to floats, short of assuming that NaN and infinity never occur.
NUMBA_FASTMATH = {"reassoc", "contract", "arcp", "afn", "nsz"}
SPLIT_COPY_BYTES = 1 << 22

_FLOATS_BEYOND_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def thread_count():
    return int(os.environ.get("ACTKIT_NUM_THREADS", "1"))


@contextmanager
def one_thread():
    before = actkit.get_num_threads()
    actkit.set_num_threads(1)
    try:
        yield
    finally:
        actkit.set_num_threads(before)


def copy_form(traffic):
    """A plain copy that reads and writes `traffic` bytes in all, shared among the threads when it is large."""
    source, target = data.empty(traffic // 2, np.uint8), data.empty(traffic // 2, np.uint8)
    source[:] = 1
    if thread_count() == 1 or traffic < SPLIT_COPY_BYTES:
        return Form(functools.partial(np.copyto, target, source))
    pool, shares = ThreadPoolExecutor(thread_count()), [np.array_split(a, thread_count()) for a in (target, source)]
    return Form(lambda: list(pool.map(np.copyto, *shares)))


@functools.cache
def numpy_names():
    import scipy.special

    return vars(np) | {name: getattr(scipy.special, name) for name in ("erf", "expit", "logit", "log_expit", "ndtr")}


@functools.cache
def load_torch():
    import torch

    torch.set_num_threads(thread_count())
    return torch


def to_torch(array):
    """A tensor on the same memory, or on a copy where torch cannot share it."""
    torch = load_torch()
    array = array if array.flags.writeable else array.copy(order="K")
    if (name := array.dtype.name) in _FLOATS_BEYOND_NUMPY:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def from_torch(tensor):
    torch = load_torch()
    if (name := str(tensor.dtype).removeprefix("torch.")) in _FLOATS_BEYOND_NUMPY:
        return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(name)
    return tensor.numpy()


@functools.cache
def load_jax():
    import jax
    import jax.scipy.special

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # saves a hand-over between threads on every call
    return jax


def jax_form(function, arrays, out=None):
    """`jax.jit` on arrays that JAX already holds. Its counterpart of `out=` is to donate the previous result."""
    jax = load_jax()
    held = [jax.numpy.array(array) for array in arrays]
    if out is None:
        compiled = jax.jit(function)
        if isinstance(compiled.eval_shape(*held), tuple):
            return Form(lambda: tuple(part.block_until_ready() for part in compiled(*held)))
        return Form(lambda: compiled(*held).block_until_ready())
    compiled = jax.jit(lambda _, *operands: function(*operands), donate_argnums=0, keep_unused=True)
    result = jax.numpy.array(out)

    def call():
        nonlocal result
        result = compiled(result, *held)
        return result.block_until_ready()

    return Form(call, lambda result: np.asarray(result.copy()))  # a view of it would forbid the next donation


def load_onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports to Microsoft, and writes to the home folder
    import onnxruntime

    return onnxruntime


def onnxruntime_form(text, arrays, dtype, out=None, constants=None):
    onnxruntime = load_onnxruntime()
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    model = expressions.as_onnx(text, arrays, dtype, constants or {})
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        raise Unsupported("it lacks an operator in this type") from None
    binding, output = session.io_binding(), session.get_outputs()[0].name
    for name, array in arrays.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    if out is not None:
        binding.bind_ortvalue_output(output, onnxruntime.OrtValue.ortvalue_from_numpy(out))
        return Form(functools.partial(session.run_with_iobinding, binding), lambda _: out)

    def call():
        binding.bind_output(output)
        session.run_with_iobinding(binding)

    return Form(call, lambda _: binding.copy_outputs_to_cpu()[0])


def numexpr_function(text, variables, dtype):
    """A function of `out`, compiled beforehand to spare `evaluate`'s look-ups."""
    import numexpr

    if "erf(" in text:
        raise Unsupported("it has no erf")
    body, constants = expressions.with_typed_constants(text, dtype)
    variables = variables | constants
    names, uses_vml = numexpr.necompiler.getExprNames(body, {})
    arrays = [np.asarray(variables[name]) for name in names]
    compiled = numexpr.NumExpr(body, [(name, numexpr.necompiler.getType(a)) for name, a in zip(names, arrays)])
    return functools.partial(compiled, *arrays, casting="unsafe", ex_uses_vml=uses_vml)


@functools.cache
def numba_function(loop, **helpers):
    """Compiles a loop, and the helpers that it calls by name. Where it says `prange`, threads share it."""
    import numba

    scope = loop.__globals__ | {"prange": numba.prange} | {name: numba.njit(helper) for name, helper in helpers.items()}
    jit = numba.njit(fastmath=NUMBA_FASTMATH, error_model="numpy", parallel=thread_count() > 1)
    return jit(types.FunctionType(loop.__code__, scope))


def require_wide_floats(*dtypes):
    if any(dtype.name in ("float16", "bfloat16") for dtype in dtypes):
        raise Unsupported("it has no 16-bit floats")
