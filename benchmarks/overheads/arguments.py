"""Small calls with unusual arguments (numbers, lists, empty arrays, tensors), or with captured ones."""

from functools import partial

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.overheads import Calls, calling, normalized_images
from benchmarks.overheads.changing import NUMBERS, softplus
from benchmarks.problem import require_library
from benchmarks.workloads import inference, preprocessing

CALLS = len(NUMBERS)
SMALL = 16  # elements


def unusual(formula, ours, inputs, numbers=(), **keywords):
    """The yardstick `small` is the same function repeated on a small float32 array, with `numbers` as parameters."""
    return Calls(formula, ours, inputs, small=(ours, [(data.uniform(SMALL, -4, 4), *numbers)] * CALLS), **keywords)


sigmoids = partial(unusual, inference.Sigmoid.formula, calling(actkit.sigmoid))


def list_operand():
    inputs, ours = [(data.uniform(100, -4, 4, np.float64).tolist(),)] * CALLS, calling(actkit.sigmoid)
    conversion = (calling(np.asarray), inputs)
    return unusual(lambda x: 1 / (1 + np.exp(-np.asarray(x))), ours, inputs, dtype=float, np_asarray=conversion)


def list_parameters():
    image, asarray = data.uniform((4, 4, 3), 0, 256, np.uint8), np.asarray
    inputs = [(image, list(data.IMAGENET_MEAN), list(data.IMAGENET_STD)) for _ in range(CALLS)]
    conversion = (lambda inputs: ((asarray(mean), asarray(std)) for _, mean, std in inputs), inputs)
    return unusual(preprocessing.Image.formula, normalized_images, inputs, (0.45, 0.225), np_asarray=conversion)


def array_parameter():
    x, betas = data.uniform(SMALL, -4, 4), data.uniform((CALLS, SMALL), 0.5, 2, seed=1)
    return unusual(softplus, calling(actkit.softplus), [(x, beta) for beta in betas], (1.5,))


def tensor(name, reference):
    """A function of a torch tensor, beside torch's own."""
    require_library("torch")
    torch = peers.load_torch()
    inputs = [(torch.tensor(data.uniform(100, -4, 4)),)] * CALLS
    theirs = getattr(torch, name, None) or getattr(torch.nn.functional, name)  # the first is cheaper
    return Calls(reference, calling(getattr(actkit, name)), inputs, plain=None, torch=(calling(theirs), inputs))


class Scaler:
    def __init__(self, mean, std, shift):
        self.mean, self.std, self.shift = mean, std, shift

    @actkit.kernel
    def transform(self, x):
        return (x - self.mean) / self.std + self.shift


def attributes(as_arrays, size=1000):
    """A method, looked up at each call. The yardstick `arguments` is a kernel that is given the three values."""

    def formula(x, /, mean, std, shift):
        return (x - mean) / std + shift

    arrays = [data.uniform(size, 0.5, 2, seed=seed) for seed in (1, 2, 3)]
    values = arrays if as_arrays else [float(each[0]) for each in arrays]
    scaler, kernel, inputs = Scaler(*values), actkit.kernel(formula), [(data.uniform(size, -4, 4), *values)] * CALLS
    given = (lambda inputs: (kernel(x, mean, std, shift) for x, mean, std, shift in inputs), inputs)
    return Calls(formula, lambda inputs: (scaler.transform(x) for x, _, _, _ in inputs), inputs, arguments=given)


ARGUMENTS = {
    "float": lambda: sigmoids([(number,) for number in NUMBERS], dtype=float),
    "empty": lambda: sigmoids([(np.empty(0, np.float32),)] * CALLS),
    "list": list_operand,
    "parameters/lists": list_parameters,
    "parameters/array": array_parameter,
}
TENSORS = {
    "tensor/relu": partial(tensor, "relu", lambda x: np.maximum(x, 0)),
    "tensor/tanh": partial(tensor, "tanh", np.tanh),
    "tensor/gelu": partial(tensor, "gelu", lambda x: x * peers.numpy_names()["ndtr"](x)),
}
ATTRIBUTES = {"attributes/numbers": partial(attributes, False), "attributes/arrays": partial(attributes, True)}
