"""Types that a kernel only reads or stores: conversions to and from the 8-bit floats, and complex spectrograms."""

from functools import partial

import ml_dtypes
import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.problem import Problem, require_shape
from benchmarks.timing import Form, WrongResult

SIZE = 1 << 20


class Conversion(Problem):
    """`plain` is ml_dtypes. The values are in range, where saturating changes nothing, so all results must be equal."""

    def __init__(self, source, target):
        self.x, self.dtype = data.uniform(SIZE, -4, 4).astype(source), np.dtype(target)
        self.true = self.x.astype(target)
        self.traffic = self.x.nbytes + self.true.nbytes
        self.enter("actkit", actkit.kernel(lambda x: x), self.x, dtype=self.dtype)
        self.enter("plain", self.x.astype, self.dtype)

    def enter_torch(self):
        return Form(partial(peers.to_torch(self.x).to, getattr(peers.load_torch(), self.dtype.name)), peers.from_torch)

    def error(self, result):
        require_shape(result, self.true.shape)
        if result.dtype != self.dtype or not np.array_equal(result, self.true):
            raise WrongResult(f"it is not the nearest {self.dtype}")
        return 0.0


class Spectrum(Problem):
    """A complex64 spectrogram with the shape of Whisper's, for 30 seconds of sound."""

    def __init__(self, formula, decorator):
        z = data.uniform((201, 2 * 3000), -4, 4).view(np.complex64)
        self.true, self.traffic = formula(z.astype(complex)), z.nbytes * 3 // 2
        self.enter("actkit", decorator(formula), z)
        self.enter("plain", formula, z)


def power(z):
    return abs(z) ** 2


def log_power(z):
    return np.log10(abs(z) ** 2)


FLOAT8 = {}
for name, small in {"e4m3fn": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}.items():
    FLOAT8[f"to_float8/{name}"] = partial(Conversion, np.float32, small)
    FLOAT8[f"from_float8/{name}"] = partial(Conversion, small, np.float32)
SPECTRA = {
    f"{decorator.__name__}/{formula.__name__}": partial(Spectrum, formula, decorator)
    for decorator in (actkit.kernel, actkit.fuse)
    for formula in (power, log_power)
}
