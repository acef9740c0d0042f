"""Kernels that read state besides their arguments, which every call must check."""

import actkit
from benchmarks import data
from benchmarks.overheads.arguments import CALLS
from benchmarks.overheads.loop import Loop, looping

SIZE = 1000  # elements

# It prints how many loops were compiled for a number that is new at every call.
CHANGING_NUMBER = """
import numpy, actkit
from actkit.backends.cpu.codegen import tile
source, loops = tile.Loop.source, []
tile.Loop.source = lambda *args: loops.append(None) or source(*args)
x, kernel = numpy.ones(1000, "float32"), actkit.kernel(lambda x: x * {factor} + 1)
for gain in numpy.linspace(0.5, 2, 201).tolist():
    assert numpy.allclose(kernel(x), {factor} + 1)
print(len(loops))
"""
FACTORS = {"captured_number/read": "gain", "captured_number/derived": "(1 - gain / 4)"}


class Scaler:
    def __init__(self, mean, std, shift):
        self.mean, self.std, self.shift = mean, std, shift

    @actkit.kernel
    def transform(self, x):
        return (x - self.mean) / self.std + self.shift


class Attributes(Loop):
    """A method, looked up at each call. Its yardstick, `arguments`, is a kernel that is given the three values."""

    def __init__(self, kind):
        arrays = [data.uniform(SIZE, 0.5, 2, seed=seed) for seed in (1, 2, 3)]
        values = arrays if kind == "arrays" else [float(each[0]) for each in arrays]
        self.scaler, self.inputs = Scaler(*values), [(data.uniform(SIZE, -4, 4), *values)] * CALLS

    @staticmethod
    def formula(x, /, mean, std, shift):
        return (x - mean) / std + shift

    def results(self, inputs):
        scaler = self.scaler
        return (scaler.transform(x) for x, _, _, _ in inputs)

    def enter_arguments(self):
        kernel = actkit.kernel(self.formula)
        return looping(lambda: (kernel(x, mean, std, shift) for x, mean, std, shift in self.inputs))
