"""Small calls whose arguments are unusual: numbers, lists, empty arrays, arrays as parameters, tensors."""

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.overheads import changing
from benchmarks.overheads.loop import Loop, apply, looping
from benchmarks.problem import require_library, require_type

CALLS = len(changing.NUMBERS)
SMALL = 16  # elements


class OddArgument(Loop):
    """Its yardstick, `small`, is the same function repeated on a small float32 array, with numbers as parameters."""

    small_parameters = ()

    def enter_small(self):
        inputs = [(data.uniform(SMALL, -4, 4), *self.small_parameters)] * CALLS
        return looping(lambda: self.results(inputs))


class OddOperand(OddArgument):
    formula = staticmethod(changing.Ragged.formula)
    kernel = staticmethod(actkit.sigmoid)


class Float(OddOperand):
    dtype = np.dtype(np.float64)

    def __init__(self):
        self.inputs = [(number,) for number in changing.NUMBERS]


class Empty(OddOperand):
    def __init__(self):
        self.inputs = [(np.empty(0, np.float32),)] * CALLS


class List(OddOperand):
    dtype = np.dtype(np.float64)

    def __init__(self):
        self.inputs = [(data.uniform(100, -4, 4, np.float64).tolist(),)] * CALLS

    @staticmethod
    def formula(x):
        return 1 / (1 + np.exp(-np.asarray(x)))

    def enter_np_asarray(self):
        return looping(lambda: apply(np.asarray, self.inputs))


class ListParameters(OddArgument):
    small_parameters = (0.45, 0.225)

    def __init__(self):
        image = data.uniform((4, 4, 3), 0, 256, np.uint8)
        self.inputs = [(image, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) for _ in range(CALLS)]

    @staticmethod
    def formula(x, mean, std):
        return (x / 255 - mean) / std

    def results(self, inputs):
        normalize = actkit.normalize
        return (normalize(x, mean=mean, std=std, divisor=255) for x, mean, std in inputs)

    def enter_np_asarray(self):
        asarray = np.asarray
        return looping(lambda: ((asarray(mean), asarray(std)) for _, mean, std in self.inputs))


class ArrayParameter(OddArgument):
    small_parameters = (1.5,)
    formula = staticmethod(changing.Softplus.formula)
    kernel = staticmethod(actkit.softplus)

    def __init__(self):
        x = data.uniform(SMALL, -4, 4)
        self.inputs = [(x, beta) for beta in data.uniform((CALLS, SMALL), 0.5, 2, seed=1)]


TENSOR_FORMULAS = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "gelu": lambda x: x * peers.numpy_names()["ndtr"](x),
}


class Tensor(Loop):
    """A function of a torch tensor, beside torch's own."""

    def __init__(self, name):
        self.name, self.kernel, self.formula = name, getattr(actkit, name), TENSOR_FORMULAS[name]
        self.inputs = [(require_library("torch").tensor(data.uniform(100, -4, 4)),)] * CALLS

    def forms_of_plain(self):
        return []  # the formula is only the reference

    def enter_torch(self):
        torch = peers.load_torch()
        function = getattr(torch, self.name, None) or getattr(torch.nn.functional, self.name)  # the first is cheaper
        return looping(lambda: apply(function, self.inputs))

    def error_of_call(self, result, arguments):
        require_type(result, type(arguments[0]))
        return super().error_of_call(result, arguments)
