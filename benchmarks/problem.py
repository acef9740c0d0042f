"""What the timer needs to know of a job: who can do it, and whether a result is right."""

import functools
import importlib.util

import ml_dtypes
import numpy as np

from benchmarks import peers
from benchmarks.peers import compilers
from benchmarks.timing import Form, Unsupported, WrongResult

# Wide enough for a peer that rounds at every step or is only accurate in absolute terms, too narrow for a mistake.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 0.02, "bfloat16": 0.1}


class Problem:
    """A contestant is a method named `enter_<name>`, which builds a form. One with several has `forms_of_<name>`."""

    consumes_input = False  # if so, `reset` runs before every call, outside the time
    calls = 1  # kernel calls in one call of a form; times are reported for one of them
    traffic: int  # bytes that a kernel call must read and write
    dtype = np.dtype(np.float32)  # of the result

    def enter(self, contestant, function, /, *args, **keywords):
        """Adds a contestant that is one call, and needs no library of its own."""
        setattr(self, f"enter_{contestant}", lambda: Form(functools.partial(function, *args, **keywords), self.read))

    def read(self, result):
        """Puts a contestant's result in the form of the true one."""
        return np.asarray(result)

    def builders(self, contestant):
        name = contestant.replace("-", "_").replace(".", "_")
        if hasattr(self, f"forms_of_{name}"):
            return getattr(self, f"forms_of_{name}")()
        return [getattr(self, f"enter_{name}")] if hasattr(self, f"enter_{name}") else []

    def enter_copy(self):
        return peers.copy_form(self.traffic)

    def enter_one_thread(self):
        return Form(self.enter_actkit().call, context=peers.one_thread)

    def reset(self):
        """Restores what a call changes, so that no contestant is judged on another's result."""

    def error(self, result):
        """The greatest error in ULP. Raises WrongResult for one that rounding cannot explain."""
        return scaled_error(result, self.true, self.dtype)


class ModelProblem(Problem):
    """One that the model runtimes can do. `model_forms` has a builder for each ONNX formula on each given runtime."""

    def forms_of_onnxruntime(self):
        return self.model_forms(peers.onnxruntime_form)

    def forms_of_openvino(self):
        return self.model_forms(*compilers.openvino_runtimes(self.operands[0].dtype))

    def forms_of_litert(self):
        return self.model_forms(compilers.litert_form)


def each(build, *texts):
    """A builder for each spelling that there is."""
    return [functools.partial(build, text) for text in texts if text]


@np.errstate(all="ignore")
def scaled_error(result, true, dtype, integer_slack=1.001):
    """The greatest error, in ULP of the true value, or of the mean true value (at most 1) if that is larger.

    A difference that comes out near zero cannot be judged against itself. An integer's ULP is 1.
    """
    require_shape(np.asarray(result), np.shape(true))
    result, true, dtype = np.ravel(np.asarray(result).astype(float)), np.ravel(np.asarray(true, float)), np.dtype(dtype)
    if not true.size:
        return 0.0
    overflows = np.isinf(result) & (result == true.astype(dtype).astype(np.float64))
    distance = np.where(overflows | (np.isnan(result) & np.isnan(true)), 0.0, np.abs(result - true))
    if dtype.kind in "biu":
        unit, limit = 1.0, 0.5 if dtype.kind == "b" else integer_slack
    else:
        size = np.nan_to_num(np.abs(true), posinf=0.0)
        info = ml_dtypes.finfo(dtype)
        scale = np.maximum(size, np.clip(size.mean(), float(info.smallest_normal), 1))
        unit, limit = 2.0 ** np.floor(np.log2(scale)) * float(info.eps), TOLERANCES[dtype.name] * scale
    if (wrong := np.flatnonzero(~(distance <= limit))).size:
        raise WrongResult(f"{result.flat[wrong[0]]:.9g} where {true.flat[wrong[0]]:.9g} is true")
    return float(np.max(distance / unit))


def greatest_error(results, true, dtype):
    """`scaled_error` of several results."""
    require_count(results, len(true))
    return max(scaled_error(*pair, dtype) for pair in zip(results, true))


def require_count(results, count):
    if len(results) != count:
        raise WrongResult(f"{len(results)} results where there are {count}")


def require_shape(result, shape):
    if result.shape != shape:
        raise WrongResult(f"shape {result.shape} where {shape} is true")


def require_type(result, expected):
    if type(result) is not expected:
        raise WrongResult(f"type {type(result).__name__} where {expected.__name__} is true")


def require_library(name):
    """The module, for a case whose input is one of that library's objects."""
    if not importlib.util.find_spec(name.partition(".")[0]):
        raise Unsupported(f"{name} is not installed")
    return importlib.import_module(name)


def written_out(function, /, *args, **keywords):
    """A call as a program has it. A partial would add 0.12 µs to unpack its dict of keywords."""
    named = {f"_{at}": value for at, value in enumerate(args)}
    arguments = ", ".join([*named, *(f"{name}={name}" for name in keywords)])
    return eval(f"lambda: _function({arguments})", {"_function": function, **named, **keywords})
