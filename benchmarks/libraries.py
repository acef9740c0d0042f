"""actkit on JAX's and torch's own functions, beside the function that each library has for the job."""

import functools
from typing import NamedTuple

import numpy as np
import scipy.special

import actkit
from benchmarks import data, peers
from benchmarks.problem import Problem, require_library, require_shape, scaled_error
from benchmarks.timing import Form

SHAPE = (256, 4096)
JUDGED_ROWS = 4
STEP = 1e-6  # of the central differences that judge a gradient


class Job(NamedTuple):
    """Each takes the arrays that `arrays` names. `jax` is given `jax.nn` first, and `torch` its functional module."""

    ours: object
    true: object
    jax: object
    torch: object
    arrays: str = "x"


def own(ours, true, jax, torch):
    return Job(ours, true, lambda nn, x: getattr(nn, jax)(x), lambda F, x: getattr(F, torch)(x))


def gelu(x):
    return x * scipy.special.ndtr(x)


def silu(x):
    return x * scipy.special.expit(x)


def over_rms(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def jax_rms_norm(nn, x, weight):
    """`jax.nn` has none. This is jitted, as its functions are."""
    return _jitted_rms_norm()(x, weight)


@functools.cache
def _jitted_rms_norm():
    jax = peers.load_jax()
    return jax.jit(lambda x, weight: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight)


JOBS = {
    "relu": own(actkit.relu, lambda x: np.maximum(x, 0), "relu", "relu"),
    "leaky_relu": own(actkit.leaky_relu, lambda x: np.maximum(x, x / 100), "leaky_relu", "leaky_relu"),
    "hardswish": own(actkit.hardswish, lambda x: x * np.clip(x + 3, 0, 6) / 6, "hard_swish", "hardswish"),
    "sigmoid": own(actkit.sigmoid, scipy.special.expit, "sigmoid", "sigmoid"),
    "tanh": own(actkit.tanh, np.tanh, "tanh", "tanh"),
    "elu": own(actkit.elu, lambda x: np.where(x > 0, x, np.expm1(x)), "elu", "elu"),
    "silu": own(actkit.silu, silu, "silu", "silu"),
    "softplus": own(actkit.softplus, lambda x: np.logaddexp(x, 0), "softplus", "softplus"),
    "mish": own(actkit.mish, lambda x: x * np.tanh(np.logaddexp(x, 0)), "mish", "mish"),
    "gelu": Job(actkit.gelu, gelu, lambda nn, x: nn.gelu(x, approximate=False), lambda F, x: F.gelu(x)),
    "gelu_tanh": Job(
        functools.partial(actkit.gelu, approximate="tanh"),
        lambda x: x * scipy.special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
        lambda nn, x: nn.gelu(x, approximate=True),
        lambda F, x: F.gelu(x, approximate="tanh"),
    ),
    "swiglu": Job(
        actkit.swiglu, lambda x, y: silu(x) * y, lambda nn, x, y: nn.silu(x) * y, lambda F, x, y: F.silu(x) * y, "xy"
    ),
    "bias_gelu": Job(
        actkit.kernel(lambda x, bias: actkit.gelu(x + bias)),
        lambda x, bias: gelu(x + bias),
        lambda nn, x, bias: nn.gelu(x + bias, approximate=False),
        lambda F, x, bias: F.gelu(x + bias),
        "xb",
    ),
    "softmax": Job(
        actkit.softmax,
        lambda x: scipy.special.softmax(x, -1),
        lambda nn, x: nn.softmax(x),
        lambda F, x: F.softmax(x, -1),
    ),
    "log_softmax": Job(
        actkit.log_softmax,
        lambda x: scipy.special.log_softmax(x, -1),
        lambda nn, x: nn.log_softmax(x),
        lambda F, x: F.log_softmax(x, -1),
    ),
    "layer_norm": Job(
        lambda x, weight, bias: actkit.layer_norm(x, weight=weight, bias=bias),
        lambda x, weight, bias: over_rms(x - x.mean(-1, keepdims=True), 1e-5) * weight + bias,
        lambda nn, x, weight, bias: nn.standardize(x) * weight + bias,
        lambda F, x, weight, bias: F.layer_norm(x, SHAPE[1:], weight, bias),
        "xwb",
    ),
    "rms_norm": Job(
        lambda x, weight: actkit.rms_norm(x, weight=weight),
        lambda x, weight: over_rms(x, 1e-6) * weight,
        jax_rms_norm,
        lambda F, x, weight: F.rms_norm(x, SHAPE[1:], weight, 1e-6),
        "xw",
    ),
}


class OnALibrary(Problem):
    dtype = np.dtype(np.float32)

    def __init__(self, name):
        self.job = JOBS[name]
        shapes = [SHAPE if letter in "xy" else SHAPE[1:] for letter in self.job.arrays]
        self.arrays = [data.uniform(shape, -4, 4, self.dtype, seed) for seed, shape in enumerate(shapes)]
        self.traffic = sum(array.nbytes for array in self.arrays) + self.arrays[0].nbytes
        self.judged = [(x[:JUDGED_ROWS] if x.ndim == 2 else x).astype(np.float64) for x in self.arrays]

    def error(self, result):
        require_shape(result, SHAPE)
        return scaled_error(result[:JUDGED_ROWS], self.job.true(*self.judged), self.dtype)


class OnTorch(OnALibrary):
    """The path is forced, as it is what a tensor on any other device takes."""

    def __init__(self, name):
        super().__init__(name)
        require_library("torch")
        self.tensors = [*map(peers.to_torch, self.arrays)]

    def enter_actkit(self):
        call = functools.partial(self.job.ours, *self.tensors)
        return Form(call, peers.from_torch, lambda: actkit.use_backend("array-api"))

    def enter_torch(self):
        return Form(
            functools.partial(self.job.torch, peers.load_torch().nn.functional, *self.tensors), peers.from_torch
        )


class EagerJax(OnALibrary):
    def __init__(self, name):
        super().__init__(name)
        require_library("jax")
        self.jax = peers.load_jax()
        self.held = [*map(self.jax.numpy.array, self.arrays)]

    def form(self, function):
        return Form(lambda: function(*self.held).block_until_ready())

    def enter_actkit(self):
        return self.form(self.job.ours)

    def enter_jax(self):
        return self.form(functools.partial(self.job.jax, self.jax.nn))


class JaxGradient(EagerJax):
    """The gradients of every array, for a loss that weighs each result. A plain sum would make softmax's 0."""

    def __init__(self, name):
        super().__init__(name)
        self.weights = data.uniform(SHAPE, -1, 1, self.dtype, len(self.arrays))
        self.traffic = 2 * sum(array.nbytes for array in self.arrays) + self.weights.nbytes

    def form(self, function):
        gradient = self.jax.jit(self.jax.grad(lambda arrays, weights: (function(*arrays) * weights).sum()))
        weights, wait = self.jax.numpy.array(self.weights), self.jax.block_until_ready
        return Form(lambda: wait(gradient(self.held, weights)), lambda gradients: np.asarray(gradients[0]))

    def error(self, result):
        """Of the first array's gradient, in a few columns."""
        require_shape(result, SHAPE)
        (x, *others), columns, slopes = self.judged, range(0, SHAPE[1], 256), []
        for column in columns:
            step = np.eye(1, SHAPE[1], column) * STEP
            change = self.job.true(x + step, *others) - self.job.true(x - step, *others)
            slopes.append((change * self.weights[:JUDGED_ROWS]).sum(-1) / (2 * STEP))
        return scaled_error(result[:JUDGED_ROWS, columns], np.transpose(slopes), self.dtype)


ON_JAX = {
    f"{mode}/{name}": functools.partial(problem, name)
    for mode, problem in (("eager", EagerJax), ("grad", JaxGradient))
    for name in JOBS
}
ON_TORCH = {f"portable/{name}": functools.partial(OnTorch, name) for name in JOBS}
OWN_FUNCTIONS = ON_JAX | ON_TORCH
