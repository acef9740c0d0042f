"""The power of a complex64 spectrogram, alone and in decibels: as a kernel, under `fuse`, and in plain NumPy."""

from functools import partial

import numpy as np

import actkit
from benchmarks import data
from benchmarks.problem import Problem, scaled_error
from benchmarks.timing import Form


def power(z):
    return abs(z) ** 2


def log_power(z):
    return np.log10(abs(z) ** 2)


class Spectrum(Problem):
    """It has the shape of Whisper's, for 30 seconds of sound."""

    def __init__(self, formula, decorator):
        self.formula, self.ours = formula, decorator(formula)
        self.z = data.uniform((201, 2 * 3000), -4, 4).view(np.complex64)
        self.traffic = self.z.nbytes * 3 // 2

    def enter_actkit(self):
        return Form(partial(self.ours, self.z))

    def enter_plain(self):
        return Form(partial(self.formula, self.z))

    def error(self, result):
        return scaled_error(result, self.formula(self.z.astype(complex)), np.float32)


SPECTRA = {
    f"{decorator.__name__}/{formula.__name__}": partial(Spectrum, formula, decorator)
    for decorator in (actkit.kernel, actkit.fuse)
    for formula in (power, log_power)
}
