"""Layers of a network on torch's tensors and JAX's arrays, forward and backward, beside the library's own function."""

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.peers import compilers
from benchmarks.problem import Problem, greatest_error, require_library
from benchmarks.timing import Form

LARGE, SMALL = (256, 4096), (10, 100)


class Layer(NamedTuple):
    ours: Callable  # takes the call keywords too
    torch: Callable  # takes `torch.nn.functional` first
    jax: Callable | None  # takes `jax.nn` first
    operands: int = 1  # of the full shape
    parameters: int = 0  # with one value for each column


@actkit.kernel
def bias_gelu(x, /, bias):
    return actkit.gelu(x + bias)


def _same_name(name):
    jax_name = name.replace("hardswish", "hard_swish")
    return Layer(getattr(actkit, name), lambda F, x: getattr(F, name)(x), lambda nn, x: getattr(nn, jax_name)(x))


@functools.cache
def _jax_rms_norm():
    """`jax.nn` has none. This is jitted, as its functions are."""
    jax = peers.load_jax()
    return jax.jit(lambda x, weight: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight)


LAYERS = {
    **{name: _same_name(name) for name in ("relu", "leaky_relu", "elu", "silu", "mish", "softplus", "hardswish")},
    "sigmoid": Layer(actkit.sigmoid, lambda F, x: x.sigmoid(), lambda nn, x: nn.sigmoid(x)),
    "tanh": Layer(actkit.tanh, lambda F, x: x.tanh(), lambda nn, x: nn.tanh(x)),
    "gelu": Layer(actkit.gelu, lambda F, x: F.gelu(x), lambda nn, x: nn.gelu(x, approximate=False)),
    "gelu_tanh": Layer(
        partial(actkit.gelu, approximate="tanh"),
        lambda F, x: F.gelu(x, approximate="tanh"),
        lambda nn, x: nn.gelu(x, approximate=True),
    ),
    "swiglu": Layer(actkit.swiglu, lambda F, x, y: F.silu(x) * y, lambda nn, x, y: nn.silu(x) * y, operands=2),
    "bias_gelu": Layer(
        bias_gelu, lambda F, x, b: F.gelu(x + b), lambda nn, x, b: nn.gelu(x + b, approximate=False), parameters=1
    ),
    "softmax": Layer(actkit.softmax, lambda F, x: x.softmax(-1), lambda nn, x: nn.softmax(x)),
    "log_softmax": Layer(actkit.log_softmax, lambda F, x: x.log_softmax(-1), lambda nn, x: nn.log_softmax(x)),
    "layer_norm": Layer(
        lambda x, weight, bias, **call: actkit.layer_norm(x, weight=weight, bias=bias, **call),
        lambda F, x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        lambda nn, x, weight, bias: nn.standardize(x) * weight + bias,
        parameters=2,
    ),
    "rms_norm": Layer(
        lambda x, weight, **call: actkit.rms_norm(x, weight=weight, **call),
        lambda F, x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        lambda nn, x, weight: _jax_rms_norm()(x, weight),
        parameters=1,
    ),
    "l2_normalize": Layer(actkit.l2_normalize, lambda F, x: F.normalize(x, dim=-1), None),
}


class OnALibrary(Problem):
    """The library's own function is the peer, and in float64 it is the reference for every result and gradient."""

    library: str

    def __init__(self, layer, arrays):
        require_library(self.library)
        self.layer, self.arrays = layer, arrays
        self.cotangent = data.uniform(arrays[0].shape, -1, 1, seed=9)  # a plain sum would make softmax's gradient 0
        self.held = self.hold(np.float32)
        self.traffic = self.bytes_moved(sum(array.nbytes for array in arrays), self.cotangent.nbytes)

    def bytes_moved(self, inputs, result):
        return inputs + result

    def enter_actkit(self):
        return self.form(self.layer.ours, *self.held)

    def enter_fast(self):
        return self.form(partial(self.layer.ours, precision="fast"), *self.held)

    def error(self, results):
        reference = self.form(self.theirs(), *self.hold(np.float64))
        return greatest_error(results, reference.read(reference.call()), np.float32)


class TorchForward(OnALibrary):
    """The array API path is forced, as it is what a tensor on any other device takes."""

    library = "torch"

    def hold(self, dtype):
        """The inputs and the cotangent as the library's arrays."""
        *inputs, cotangent = (peers.load_torch().tensor(x.astype(dtype)) for x in (*self.arrays, self.cotangent))
        return inputs, cotangent

    def theirs(self):
        return partial(self.layer.torch, peers.load_torch().nn.functional)

    def form(self, function, inputs, cotangent):
        return Form(partial(function, *inputs), lambda y: [y.numpy()], partial(actkit.use_backend, "array-api"))

    def enter_torch(self):
        return self.form(self.theirs(), *self.held)


class TorchTraining(TorchForward):
    """The result, and the gradient of every input."""

    def bytes_moved(self, inputs, result):
        return 3 * inputs + 2 * result

    def form(self, function, inputs, cotangent):
        inputs, grad = [x.requires_grad_() for x in inputs], peers.load_torch().autograd.grad

        def call():
            y = function(*inputs)
            return y, *grad(y, inputs, cotangent)

        return Form(call, lambda results: [each.detach().numpy() for each in results])

    def enter_torch_compile(self):
        return self.form(compilers.torch_compile(self.theirs()), *self.held)


class JaxForward(OnALibrary):
    library = "jax"

    def hold(self, dtype):
        *inputs, cotangent = (peers.load_jax().numpy.array(x, dtype) for x in (*self.arrays, self.cotangent))
        return inputs, cotangent

    def theirs(self):
        return partial(self.layer.jax, peers.load_jax().nn)

    def form(self, function, inputs, cotangent):
        return Form(lambda: function(*inputs).block_until_ready(), lambda y: [y])

    def enter_jax(self):
        return self.form(self.theirs(), *self.held)


class JaxGradient(JaxForward):
    def bytes_moved(self, inputs, result):
        return 2 * inputs + result

    def form(self, function, inputs, cotangent):
        jax = peers.load_jax()
        gradient = jax.jit(jax.grad(lambda inputs, cotangent: (function(*inputs) * cotangent).sum()))
        return Form(lambda: jax.block_until_ready(gradient(inputs, cotangent)), list)


def one_layer(problem, layer, shape):
    arrays = [data.uniform(shape, -4, 4, seed=seed) for seed in range(layer.operands)]
    arrays += [data.uniform(shape[-1], 0.5, 1.5, seed=seed) for seed in range(layer.parameters)]
    return problem(layer, arrays)


def network(batch=256, width=128, hidden=512):
    """The feed-forward block of a transformer. Its two matrix products are torch's for every contestant."""

    def ours(x, weight, bias, first, first_bias, second, **call):
        normalised = actkit.layer_norm(x, weight=weight, bias=bias, **call)
        return x + bias_gelu(normalised @ first, first_bias, **call) @ second

    def theirs(F, x, weight, bias, first, first_bias, second):
        return x + F.gelu(first_bias.addmm(F.layer_norm(x, weight.shape, weight, bias), first)) @ second

    sizes = [((batch, width), 4), (width, 1), (width, 1), ((width, hidden), 0.1), (hidden, 1), ((hidden, width), 0.1)]
    arrays = [data.uniform(shape, -size, size, seed=seed) for seed, (shape, size) in enumerate(sizes)]
    return TorchTraining(Layer(ours, theirs, None), arrays)


def _cases(prefix, problem, layers, shape=LARGE):
    return {f"{prefix}/{name}": partial(one_layer, problem, layer, shape) for name, layer in layers.items()}


_IN_BOTH = {name: layer for name, layer in LAYERS.items() if layer.jax}
TRAINING = _cases("backward", TorchTraining, LAYERS) | {"network/mlp": network}
SMALL_TRAINING = _cases("backward_1000", TorchTraining, LAYERS, SMALL)
ON_JAX = _cases("eager", JaxForward, _IN_BOTH) | _cases("grad", JaxGradient, _IN_BOTH)
ON_TORCH = _cases("portable", TorchForward, _IN_BOTH)
