"""A forward and a backward pass on torch's CPU tensors, and one step of a small network."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.problem import Problem, require_library, require_shape, scaled_error
from benchmarks.timing import Form

LARGE, SMALL = (256, 4096), (10, 100)


class Layer(NamedTuple):
    ours: Callable
    theirs: Callable  # takes `torch.nn.functional` first
    operands: int = 1  # of the full shape
    parameters: int = 0  # with one value for each column


@actkit.kernel
def bias_gelu(x, /, bias):
    return actkit.gelu(x + bias)


def _same_name(name):
    return Layer(getattr(actkit, name), lambda F, x: getattr(F, name)(x))


LAYERS = {
    **{
        name: _same_name(name)
        for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "hardswish")
    },
    "sigmoid": Layer(actkit.sigmoid, lambda F, x: x.sigmoid()),
    "tanh": Layer(actkit.tanh, lambda F, x: x.tanh()),
    "gelu_tanh": Layer(lambda x: actkit.gelu(x, approximate="tanh"), lambda F, x: F.gelu(x, approximate="tanh")),
    "swiglu": Layer(actkit.swiglu, lambda F, gate, up: F.silu(gate) * up, operands=2),
    "bias_gelu": Layer(bias_gelu, lambda F, x, bias: F.gelu(x + bias), parameters=1),
    "softmax": Layer(actkit.softmax, lambda F, x: x.softmax(-1)),
    "log_softmax": Layer(actkit.log_softmax, lambda F, x: x.log_softmax(-1)),
    "layer_norm": Layer(
        lambda x, weight, bias: actkit.layer_norm(x, weight=weight, bias=bias),
        lambda F, x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        parameters=2,
    ),
    "rms_norm": Layer(
        lambda x, weight: actkit.rms_norm(x, weight=weight),
        lambda F, x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        parameters=1,
    ),
    "l2_normalize": Layer(actkit.l2_normalize, lambda F, x: F.normalize(x, dim=-1)),
}


class Passes(Problem):
    """The result, and the gradient of every input. torch's own function in float64 is the reference."""

    dtype = np.dtype(np.float32)

    def __init__(self, ours, theirs, arrays, cotangent):
        require_library("torch")
        self.torch = torch = peers.load_torch()
        self.ours, self.theirs = ours, partial(theirs, torch.nn.functional)
        self.inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
        self.cotangent = torch.tensor(cotangent)
        self.traffic = 3 * sum(array.nbytes for array in arrays) + 2 * cotangent.nbytes

    def form(self, function):
        inputs, cotangent, grad = self.inputs, self.cotangent, self.torch.autograd.grad

        def call():
            y = function(*inputs)
            return y, *grad(y, inputs, cotangent)

        return Form(call, lambda results: [each.detach().numpy() for each in results])

    def enter_actkit(self):
        return self.form(self.ours)

    def enter_torch(self):
        return self.form(self.theirs)

    def enter_torch_compile(self):
        self.torch.compiler.reset()  # or the earlier cases would count towards its limit on compiling again
        return self.form(self.torch.compile(self.theirs, fullgraph=True, dynamic=False))

    def error(self, results):
        inputs = [x.detach().double().requires_grad_() for x in self.inputs]
        y = self.theirs(*inputs)
        errors = []
        for result, true in zip(
            results, (y, *self.torch.autograd.grad(y, inputs, self.cotangent.double())), strict=True
        ):
            require_shape(result, tuple(true.shape))
            errors.append(scaled_error(result.ravel(), true.detach().numpy().ravel(), self.dtype))
        return max(errors)


def one_layer(name, shape):
    ours, theirs, operands, parameters = LAYERS[name]
    arrays = [data.uniform(shape, -4, 4, seed=seed) for seed in range(operands)]
    arrays += [data.uniform(shape[-1], 0.5, 1.5, seed=seed) for seed in range(parameters)]
    return Passes(ours, theirs, arrays, data.uniform(shape, -1, 1, seed=9))


def network(batch=256, width=128, hidden=512):
    """The feed-forward block of a transformer. Its two matrix products are torch's for every contestant."""

    def ours(x, weight, bias, first, first_bias, second):
        return x + bias_gelu(actkit.layer_norm(x, weight=weight, bias=bias) @ first, first_bias) @ second

    def theirs(F, x, weight, bias, first, first_bias, second):
        return x + F.gelu(first_bias.addmm(F.layer_norm(x, weight.shape, weight, bias), first)) @ second

    sizes = [((batch, width), 4), (width, 1), (width, 1), ((width, hidden), 0.1), (hidden, 1), ((hidden, width), 0.1)]
    arrays = [data.uniform(shape, -size, size, seed=seed) for seed, (shape, size) in enumerate(sizes)]
    return Passes(ours, theirs, arrays, data.uniform((batch, width), -1, 1, seed=9))


LARGE_PASSES = {f"backward/{name}": partial(one_layer, name, LARGE) for name in LAYERS}
SMALL_PASSES = {f"backward_1000/{name}": partial(one_layer, name, SMALL) for name in LAYERS}
NETWORKS = {"network/mlp": network}
TRAINING = LARGE_PASSES | SMALL_PASSES | NETWORKS
