"""Conversions between float32 and the 8-bit floats, beside ml_dtypes (as "plain") and torch."""

from functools import partial

import ml_dtypes
import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.problem import Problem, require_shape
from benchmarks.timing import Form, WrongResult

SIZE = 1 << 20


class Conversion(Problem):
    """The values are within the range, where saturating changes nothing, so every result must be the same."""

    def __init__(self, source, target):
        self.x, self.dtype = data.uniform(SIZE, -4, 4).astype(source), np.dtype(target)
        self.true = self.x.astype(target)
        self.traffic = self.x.nbytes + self.true.nbytes

    def enter_actkit(self):
        return Form(partial(actkit.kernel(lambda x: x), self.x, dtype=self.dtype))

    def enter_plain(self):
        return Form(partial(self.x.astype, self.dtype))

    def enter_torch(self):
        return Form(partial(peers.to_torch(self.x).to, getattr(peers.load_torch(), self.dtype.name)), peers.from_torch)

    def error(self, result):
        require_shape(result, self.true.shape)
        if result.dtype != self.dtype or not np.array_equal(result, self.true):
            raise WrongResult(f"it is not the nearest {self.dtype}")
        return 0.0


FLOAT8 = {}
for name, small in {"e4m3fn": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}.items():
    FLOAT8[f"to_float8/{name}"] = partial(Conversion, np.float32, small)
    FLOAT8[f"from_float8/{name}"] = partial(Conversion, small, np.float32)
