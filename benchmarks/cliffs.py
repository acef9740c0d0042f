"""Formulas and layouts that suit NumPy's own loops, or that a fused loop finds awkward, beside the plain function."""

from functools import partial

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.problem import Problem
from benchmarks.timing import Form

SIZE = 1 << 18


def _is_float_array(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


class Plain(Problem):
    """A formula as a kernel and as it stands. The truth is the same formula in float64."""

    def __init__(self, formula, *arguments):
        self.formula, self.arguments = formula, arguments
        plain = np.asarray(formula(*arguments))
        self.dtype = plain.dtype
        self.traffic = plain.nbytes + sum(np.asarray(each).nbytes for each in arguments)
        self.true = formula(*(each.astype(float) if _is_float_array(each) else each for each in arguments))
        self.enter("actkit", actkit.kernel(formula), *arguments, dtype=self.dtype)  # or integers would give floats
        self.enter("plain", formula, *arguments)


class Shifted(Plain):
    """The result goes one element further on in the input's own memory."""

    def __init__(self, step):
        self.start = data.uniform(SIZE + 1, -4, 4)
        self.memory = self.start.copy()
        x, out = (self.memory[:-1], self.memory[1:])[::step]
        super().__init__(lambda x: -x, x)
        self.enter("actkit", actkit.negative, x, out=out)
        self.enter("plain", np.negative, x, out=out)

    def reset(self):
        self.memory[:] = self.start


class Gamma(Plain):
    """A curve from bytes to bytes, which OpenCV looks up in a table that was made beforehand."""

    def __init__(self, gamma):
        pixels = data.uniform((1080, 1920, 3), 0, 256, np.uint8)
        super().__init__(lambda x, gamma: ((x / np.float32(255)) ** gamma * 255 + 0.5).astype(np.uint8), pixels, gamma)

    def enter_opencv(self):
        import cv2

        cv2.setNumThreads(peers.thread_count())
        pixels, gamma = self.arguments
        return Form(partial(cv2.LUT, pixels, self.formula(np.arange(256, dtype=np.uint8)[None, :, None], gamma)))


def _of(formula, dtype, *domains, numbers=(), shape=SIZE):
    arrays = (data.uniform(shape, *domain, dtype, seed) for seed, domain in enumerate(domains))
    return Plain(formula, *arrays, *numbers)


def _mixed(shape, dtype):
    x, y = (data.uniform(shape, 0, 100, dtype, seed) for seed in range(2))
    return Plain(lambda x, y: x + y, x, np.asfortranarray(y))


def _alternating(x):
    for number in range(40):
        x = x - x.sum(number % 2, keepdims=True) * 1e-4
    return x


def _sums(x):
    return sum((x * (1 + number)).sum(number % 2, keepdims=True) for number in range(40))


POSITIVE, ORDINARY, FLOATS = (0.01, 10), (-4, 4), ("float32", "float64")
_FORMULAS = {
    **{f"power/{y}": (lambda x, y: x**y, [POSITIVE], (y,)) for y in (2.0, 0.5, 2.2)},
    "power/arrays": (lambda x, y: x**y, [POSITIVE, ORDINARY], ()),
    "power/of_ten": (lambda x: 10**x, [ORDINARY], ()),
    "cbrt": (lambda x: np.cbrt(x), [ORDINARY], ()),
    "tan/1e8": (lambda x: np.tan(x), [(1e8, 2e8)], ()),
    **{f"divide/{y:g}": (lambda x, y: x / y, [ORDINARY], (y,)) for y in (-3.0, 1e-30, 1e30)},
}
CLIFFS = {
    **{
        f"{name}/{dtype}": partial(_of, formula, dtype, *domains, numbers=numbers)
        for name, (formula, domains, numbers) in _FORMULAS.items()
        for dtype in FLOATS
    },
    **{
        f"mixed/{SIZE // inner}x{inner}/{dtype}": partial(_mixed, (SIZE // inner, inner), dtype)
        for dtype in ("uint8", "int16")
        for inner in (5, 12, 17, 31)
    },
    **{f"mixed/5^7/{dtype}": partial(_mixed, (5,) * 7, dtype) for dtype in ("uint8", "float32")},
    "sums/chained": partial(_of, _alternating, "float32", ORDINARY, shape=(1500, 1500)),
    "sums/apart": partial(_of, _sums, "float32", (0, 4), shape=(1500, 1500)),
    "gamma/one": partial(Gamma, 2.2),
    "gamma/by_channel": partial(Gamma, np.float32([2.2, 1.8, 2.4])),
    "shifted/later": partial(Shifted, 1),
    "shifted/earlier": partial(Shifted, -1),
    **{
        f"centre/{rows}x{columns}": partial(_of, lambda x: x - x.mean(0), "float32", ORDINARY, shape=(rows, columns))
        for rows, columns in [(1000, 1000), (100, 10_000), (4000, 1024), (100_000, 10)]
    },
}
