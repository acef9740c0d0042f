"""One reduction, along each axis of an array or over all of it.

The numba loops see the array as (outer, length, inner) and reduce the middle axis: axis 1 of (300, 512, 512) is that
very shape, axis 2 is (153600, 512, 1), and the whole is (1, 78643200, 1). Where inner is 1, a `contiguous` loop
vectorises the reduced axis. Otherwise a `strided` loop vectorises the inner one, a tile at a time.
"""

import functools
import math

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.problem import each
from benchmarks.timing import Form
from benchmarks.workloads.base import parts
from benchmarks.workloads.reductions import Reduction, f32

TILE = 2048  # elements; a tile of input and its accumulators fit in L1
CHECKED_SLICES = 2048
NAN_KEY = np.int32(0x7FFFFFFF)  # the greatest int32, and the bits of a NaN


def to_key(value):
    """What a loop compares in place of a value. An integer is its own key; `FLOAT_KEYS` serves for float32."""
    return value


def from_key(key):
    return key


def float_to_key(value):
    """An int32 in the order of the floats, with NaN greatest, since numba vectorises a maximum only of integers."""
    bits = f32(value).view(np.int32)
    return NAN_KEY if value != value else np.int32(-(bits & NAN_KEY) if bits < 0 else bits)


def float_from_key(key):
    size = np.int32(abs(key)).view(f32)
    return -size if key < 0 else size


INTEGER_KEYS = {"to_key": to_key, "from_key": from_key}
FLOAT_KEYS = {"to_key": float_to_key, "from_key": float_from_key}


def widened(x):
    """(outer, length, inner) with several steps of the middle axis laid side by side, if the inner one is short."""
    outer, length, inner = x.shape
    return x.reshape(outer, -1, inner * math.gcd(length, 160)) if 1 < inner < 64 else x


class AlongAxis(Reduction):
    result_types: tuple  # None stands for the input's

    def __init__(self, shape, source, axis):
        self.axis = axis = None if axis == "whole" else int(axis.removeprefix("axis"))
        self.arrays = (self.values(shape, source),)
        before, after = ((), ()) if axis is None else (shape[:axis], shape[axis + 1 :])
        self.split = (math.prod(before), -1, math.prod(after))
        self.results = [(before + after, dtype or source) for dtype in self.result_types]

    def values(self, shape, source):
        """The data repeats, so the extremes are put near its end, where a search cannot stop early."""
        bound = 8 if source == "float32" else 1000
        x = data.uniform(shape, -bound, bound, source)
        x.flat[-5], x.flat[-3] = -bound - 1, bound + 1
        return x

    def probes(self, shape):
        return data.probes(shape, CHECKED_SLICES)

    @functools.cached_property
    def true(self):
        (x,), (shape, _) = self.arrays, self.results[0]
        slices = x.ravel() if self.axis is None else np.moveaxis(x, self.axis, -1)[self.probes(shape)]
        return parts(self.reduce(slices.astype(float), -1))

    @functools.cached_property
    def formula(self):
        reduce, axis = self.reduce, self.axis
        return lambda x: reduce(x, axis)

    def shaped(self, result):
        return tuple(part.reshape(self.results[0][0]) for part in parts(result))

    def numpy_layout(self, x):
        """(outer, length, inner) as NumPy reduces it fastest: short rows are transposed."""
        x = x.reshape(self.split)
        return np.ascontiguousarray(x.T).reshape(1, x.shape[1], -1) if x.shape[2] == 1 and x.shape[1] < 64 else x

    def forms_of_torch(self):
        def build(spelling):
            (x,) = self.torch_operands()
            operands = (x.ravel(), 0) if self.axis is None else (x, self.axis)
            return Form(functools.partial(spelling, peers.load_torch(), *operands), peers.from_torch)

        return each(build, *self.torch_spellings)

    def torch_to_compile(self, torch, x):
        return self.torch_spellings[0](torch, *((x.ravel(), 0) if self.axis is None else (x, self.axis)))

    def jax(self, jax, x):
        return self.formula(x)

    def enter_numba(self):
        x = self.arrays[0].reshape(self.split)
        jit = functools.partial(peers.numba_function, **(FLOAT_KEYS if x.dtype == f32 else INTEGER_KEYS))
        if x.shape[2] == 1:
            call = functools.partial(jit(self.contiguous), x.reshape(x.shape[:2]))
        elif widened(x).shape == x.shape:
            call = functools.partial(jit(self.strided), x)
        else:
            call = functools.partial(self.short_inner, jit(self.strided), x)
        return Form(lambda: self.shaped(call()[: len(self.results)]))


def reduce_middle(ufunc, x):
    wide = widened(x)
    result = ufunc.reduce(wide, 1)
    return result if wide is x else ufunc.reduce(result.reshape(len(x), -1, x.shape[2]), 1)


class LogSumExp(AlongAxis):
    result_types = (f32,)
    torch_spellings = (
        lambda torch, x, axis: x.logsumexp(axis),
        lambda torch, x, axis: LogSumExp.torch_in_place(x, axis),
    )

    def values(self, shape, source):
        """Over a wider range of integers, most exponentials would underflow."""
        return data.uniform(shape, -8, 8, source)

    @staticmethod
    def reduce(x, axis):
        top = x.max(axis, keepdims=True)
        return np.log(np.exp(x - top).sum(axis)) + top.squeeze(axis)

    @property
    def onnx(self):
        x = "x" if self.arrays[0].dtype == f32 else "Cast(x, to=1)"
        axes = list(range(self.arrays[0].ndim)) if self.axis is None else [self.axis]
        top = f"ReduceMax({x}, {axes})"
        return f"ReduceSum(log(ReduceSum(exp({x} - {top}), {axes})) + {top}, {axes}, keepdims=0)"

    def kernel_call(self, views):
        return functools.partial(actkit.logsumexp, *views, self.axis)

    def plain(self, x):
        import scipy.special

        return scipy.special.logsumexp(x, self.axis).astype(f32, copy=False)

    def numpy(self, x):
        x = self.numpy_layout(x)
        top, wide = reduce_middle(np.maximum, x), widened(x)
        y = np.subtract(wide, np.tile(top, wide.shape[2] // x.shape[2])[:, None], dtype=f32)
        return self.shaped(np.log(reduce_middle(np.add, np.exp(y, out=y).reshape(x.shape))) + top)

    @staticmethod
    def torch_in_place(x, axis):
        top = x.amax(axis, keepdim=True).float()
        y = x - top if x.is_floating_point() else x.float().sub_(top)
        return y.exp_().sum(axis).log_().add_(top.squeeze(axis))

    def jax(self, jax, x):
        return jax.nn.logsumexp(x.astype(f32), self.axis)

    @staticmethod
    def contiguous(x):
        y = np.empty(len(x), f32)
        for i in range(len(x)):
            key, total = to_key(x[i, 0]), 0.0
            for j in range(x.shape[1]):
                key = max(key, to_key(x[i, j]))
            top = f32(from_key(key))
            for j in range(x.shape[1]):
                total += np.exp(f32(x[i, j]) - top)
            y[i] = np.log(f32(total)) + top
        return (y,)

    @staticmethod
    def strided(x):
        y = np.empty((len(x), x.shape[2]), f32)
        for i in range(len(x)):
            for start in range(0, x.shape[2], TILE):
                top = x[i, 0, start : start + TILE].copy()
                total = np.zeros(len(top))
                for j in range(1, x.shape[1]):
                    row = x[i, j, start : start + TILE]
                    for k in range(len(row)):
                        top[k] = max(top[k], row[k])
                for j in range(x.shape[1]):
                    row = x[i, j, start : start + TILE]
                    for k in range(len(row)):
                        total[k] += np.exp(f32(row[k]) - f32(top[k]))
                y[i, start : start + TILE] = np.log(total.astype(f32)) + top
        return (y,)

    @staticmethod
    def short_inner(strided, x):
        (lanes,) = strided(widened(x))
        return strided(lanes.reshape(len(x), -1, x.shape[2]))


class MinMax(AlongAxis):
    result_types = (None, None)
    torch_spellings = (
        lambda torch, x, axis: torch.aminmax(x, dim=axis if x.ndim > 1 else None),
        lambda torch, x, axis: (x.amin(axis), x.amax(axis)),
    )

    @staticmethod
    def reduce(x, axis):
        return x.min(axis), x.max(axis)

    def kernel_call(self, views):
        return functools.partial(actkit.minmax, *views, self.axis)

    def numpy(self, x):
        x = self.numpy_layout(x)
        return self.shaped((reduce_middle(np.minimum, x), reduce_middle(np.maximum, x)))

    @staticmethod
    def contiguous(x):
        lows, highs = np.empty(len(x), x.dtype), np.empty(len(x), x.dtype)
        for i in range(len(x)):
            low = high = to_key(x[i, 0])
            for j in range(x.shape[1]):
                key = to_key(x[i, j])
                low, high = min(low, key), max(high, key)
            lows[i], highs[i] = from_key(high if high == NAN_KEY else low), from_key(high)
        return lows, highs

    @staticmethod
    def strided(x):
        lows, highs = x[:, 0].copy(), x[:, 0].copy()
        for i in range(len(x)):
            for start in range(0, x.shape[2], TILE):
                low, high = lows[i, start : start + TILE], highs[i, start : start + TILE]
                for j in range(1, x.shape[1]):
                    row = x[i, j, start : start + TILE]
                    for k in range(len(row)):
                        value, below, above = row[k], low[k], high[k]
                        low[k] = value if (value < below) | (value != value) else below
                        high[k] = value if (value > above) | (value != value) else above
        return lows, highs

    @staticmethod
    def short_inner(strided, x):
        lows, highs = (lanes.reshape(len(x), -1, x.shape[2]) for lanes in strided(widened(x)))
        return lows.min(1), highs.max(1)


class ArgMax(AlongAxis):
    result_types = (np.int64,)
    torch_spellings = (lambda torch, x, axis: x.argmax(axis), lambda torch, x, axis: x.max(axis).indices)

    @staticmethod
    def reduce(x, axis):
        return np.argmax(x, axis=axis)

    @property
    def onnx(self):
        return f"ArgMax({'Reshape(x, [-1])' if self.axis is None else 'x'}, axis={self.axis or 0}, keepdims=0)"

    def forms_of_numpy(self):
        """Along any axis but the last, `np.argmax` transposes its input. A bool array is cheaper to transpose."""
        return [self.enter_numpy] if self.split[2] > 1 else []

    def numpy(self, x):
        x = x.reshape(self.split)
        top = reduce_middle(np.maximum, x)
        return self.shaped((x if np.isnan(top).any() else x == top[:, None]).argmax(1))

    @staticmethod
    def contiguous(x):
        """Finds the first tile that holds the maximum, then searches only that one."""
        y = np.empty(len(x), np.int64)
        for i in range(len(x)):
            best, place = to_key(x[i, 0]), 0
            for start in range(0, x.shape[1], TILE):
                tile, top = x[i, start : start + TILE], best
                for j in range(len(tile)):
                    top = max(top, to_key(tile[j]))
                if top > best:
                    best, place = top, start
            tile, first = x[i, place : place + TILE], np.int32(TILE)
            for j in range(len(tile)):
                first = min(first, np.int32(j if to_key(tile[j]) == best else TILE))
            y[i] = place + first
        return (y,)

    @staticmethod
    def strided(x):
        """The places, and after them the maxima, which `short_inner` needs."""
        y, tops = np.empty((len(x), x.shape[2]), np.int64), x[:, 0].copy()
        for i in range(len(x)):
            for start in range(0, x.shape[2], TILE):
                top = tops[i, start : start + TILE]
                place = np.zeros(len(top), np.int32)
                for j in range(1, x.shape[1]):
                    row = x[i, j, start : start + TILE]
                    for k in range(len(row)):
                        value, best, at = row[k], top[k], place[k]
                        better = (not value <= best) & (best == best)
                        top[k], place[k] = value if better else best, np.int32(j) if better else at
                y[i, start : start + TILE] = place
        return y, tops

    @staticmethod
    def short_inner(strided, x):
        places, tops = (lanes.reshape(len(x), -1, x.shape[2]) for lanes in strided(widened(x)))
        places = places * places.shape[1] + np.arange(places.shape[1])[:, None]
        return (places.min(1, where=(tops == tops.max(1, keepdims=True)) | np.isnan(tops), initial=x.shape[1]),)
