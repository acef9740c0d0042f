"""Chains that return a reduction, or that reduce over other axes than the last."""

import functools
import math

import numpy as np

from benchmarks import data, peers
from benchmarks.problem import each
from benchmarks.timing import Form
from benchmarks.workloads.base import Reducing, parts

f32 = np.float32


class Reduction(Reducing):
    """A workload that sets `results`: it has one result or a tuple of them, each of its own shape and type."""

    integer_slack = 0

    def builders(self, contestant):
        def reading_each_part(build):
            form = build()
            return Form(form.call, lambda result: tuple(map(form.read, parts(result))), form.context)

        return each(reading_each_part, *super().builders(contestant))

    def plain(self, *arrays):
        results = zip(parts(self.formula(*arrays)), self.results)
        return tuple(part.astype(dtype, copy=False) for part, (_, dtype) in results)

    def enter_numba(self):
        return Form(functools.partial(peers.numba_function(self.loop), *self.arrays))


class Pooling(Reduction):
    """Sentence embeddings: the mean over the tokens that are not padding, scaled to unit length."""

    # The count of tokens cancels in the scaling.
    onnx = "LpNormalization(ReduceSum(h * Unsqueeze(Cast(mask, to=1), [2]), [1], keepdims=0))"

    def __init__(self, shape):
        batch, tokens, width = shape
        lengths = data.uniform((batch, 1), tokens // 4, tokens + 1, np.int64)
        self.arrays = (data.uniform(shape, -1, 1), (np.arange(tokens) < lengths).astype(np.int64))
        self.results = [((batch, width), f32)]

    @staticmethod
    def formula(h, mask):
        mean = (h * mask[..., None]).sum(1) / mask.sum(1)[:, None]
        return mean / np.linalg.norm(mean, axis=-1, keepdims=True)

    def numpy(self, h, mask):
        y = np.vecmat((mask / mask.sum(1, keepdims=True)).astype(f32), h)
        y /= np.sqrt(np.vecdot(y, y))[:, None]
        return y

    def torch(self, torch, h, mask):
        y = torch.bmm((mask / mask.sum(1, keepdim=True))[:, None], h)[:, 0]
        return y.div_(torch.linalg.vector_norm(y, dim=-1, keepdim=True))

    def jax(self, jax, h, mask):
        y = jax.numpy.einsum("bt,btw->bw", (mask / mask.sum(1, keepdims=True)).astype(f32), h)
        return y / jax.numpy.linalg.norm(y, axis=-1, keepdims=True)

    @staticmethod
    def loop(h, mask):
        y = np.zeros((h.shape[0], h.shape[2]), f32)
        for i in range(h.shape[0]):
            row, share, squares = y[i], f32(1 / mask[i].sum()), f32(0)
            for j in range(h.shape[1]):
                weight = f32(mask[i, j]) * share
                for k in range(len(row)):
                    row[k] += h[i, j, k] * weight
            for k in range(len(row)):
                squares += row[k] * row[k]
            row *= f32(1) / np.sqrt(squares)
        return y


class PerImage(Reduction):
    """Standardises each channel. The peers work on whole lines of pixels, as an axis of 3 is too short for them."""

    def __init__(self, shape, source):
        x = data.uniform(shape, 0, 256 if source == "uint8" else 1)
        x *= np.linspace(1, 0.5, shape[-1], dtype=f32)  # so that no channel can pass on another's moments
        self.arrays, self.results = (data.tiled(x.astype(source).ravel(), shape),), [(shape, f32)]

    @staticmethod
    def formula(x):
        return (x - x.mean(axis=(0, 1))) / x.std(axis=(0, 1))

    @staticmethod
    def line_of_means(xp, sums, shape):
        """Each channel's mean, repeated along a line, from the sums over all lines."""
        height, width, channels = shape
        return xp.tile(sums.reshape(width, channels).sum(0) / (height * width), (width,))

    def numpy(self, x):
        y = x.reshape(len(x), -1).astype(f32)
        y -= self.line_of_means(np, y.sum(0), x.shape)
        y *= self.line_of_means(np, np.einsum("ij,ij->j", y, y), x.shape) ** -0.5
        return y.reshape(x.shape)

    def torch(self, torch, x):
        y = x.flatten(1).to(torch.float32, copy=True)
        y -= self.line_of_means(torch, y.sum(0), x.shape)
        y *= self.line_of_means(torch, torch.linalg.vecdot(y, y, dim=0), x.shape).rsqrt_()
        return y.view(x.shape)

    def jax(self, jax, x):
        y = x.reshape(len(x), -1).astype(f32)
        y -= self.line_of_means(jax.numpy, y.sum(0), x.shape)
        return (y * jax.lax.rsqrt(self.line_of_means(jax.numpy, (y * y).sum(0), x.shape))).reshape(x.shape)

    @staticmethod
    def loop(x):
        lines, channels = x.reshape(len(x), -1), x.shape[2]
        length, pixels = lines.shape[1], x.size // channels
        sums, squares = np.zeros(length), np.zeros(length)
        for i in range(len(lines)):
            for j in range(length):
                value = np.float64(lines[i, j])
                sums[j] += value
                squares[j] += value * value
        means, scales, y = np.empty(length, f32), np.empty(length, f32), np.empty(lines.shape, f32)
        for c in range(channels):
            mean = sums[c::channels].sum() / pixels
            means[c::channels] = mean
            scales[c::channels] = 1 / np.sqrt(squares[c::channels].sum() / pixels - mean * mean)
        for i in range(len(lines)):
            for j in range(length):
                y[i, j] = (f32(lines[i, j]) - means[j]) * scales[j]
        return y.reshape(x.shape)


class Columns(Reduction):
    """The mean, standard deviation and z-score of each column of a table with missing values."""

    def __init__(self, shape, order):
        x = data.uniform(shape if order == "C" else shape[::-1], -3, 5, np.float64)
        x = data.scatter(x, np.nan, 0.05)
        self.arrays, self.order = (x if order == "C" else x.T,), order
        self.results = [(shape[1:], float), (shape[1:], float), (shape, float)]

    @staticmethod
    def formula(x):
        mean, std = np.nanmean(x, axis=0), np.nanstd(x, axis=0)
        return mean, std, (x - mean) / std

    def numpy(self, x):
        missing, y = np.isnan(x), x.copy("K")
        count = len(x) - missing.sum(0)
        np.copyto(y, 0, where=missing)
        mean = y.sum(0) / count
        y -= mean
        np.copyto(y, 0, where=missing)
        std = np.sqrt(np.einsum("ij,ij->j", y, y) / count)
        y *= 1 / std
        np.copyto(y, np.nan, where=missing)
        return mean, std, y

    def enter_bottleneck(self):
        import bottleneck

        def call(x):
            mean, std = bottleneck.nanmean(x, axis=0), bottleneck.nanstd(x, axis=0)
            y = x - mean
            y *= 1 / std
            return mean, std, y

        return Form(functools.partial(call, *self.arrays))

    def torch(self, torch, x):
        y = torch.eq(x, x, out=torch.empty_like(x))
        count = y.sum(0)
        mean = x.nansum(0) / count
        std = (torch.sub(x, mean, out=y).square_().nansum(0) / count).sqrt_()
        return mean, std, torch.sub(x, mean, out=y).mul_(1 / std)

    def torch_to_compile(self, torch, x):
        mean = x.nanmean(0)
        std = (x - mean).square().nanmean(0).sqrt()
        return mean, std, (x - mean) * (1 / std)

    def jax(self, jax, x):
        axis = 0 if self.order == "C" else 1  # it holds the transpose of an F-order table
        mean, std = jax.numpy.nanmean(x, axis, keepdims=True), jax.numpy.nanstd(x, axis, keepdims=True)
        return mean.ravel(), std.ravel(), (x - mean) / std

    def reading(self, form):
        return form if self.order == "C" else Form(form.call, lambda part: form.read(part).T)

    def enter_numba(self):
        loop, (x,) = peers.numba_function(self.loop_by_rows if self.order == "C" else self.loop_by_columns), self.arrays
        return Form(lambda: loop(x, np.empty_like(x)))  # NumPy asks for huge pages, and numba's allocator does not

    # Both loops take the moments in one pass, about the first value that is present so that little cancels.

    @staticmethod
    def loop_by_rows(x, y):
        height, width = x.shape
        first, count, sums, squares = np.zeros((4, width))
        for j in range(width):
            for i in range(height):
                first[j] = x[i, j]
                if not np.isnan(first[j]):
                    break
        for i in range(height):
            for j in range(width):
                present = not np.isnan(x[i, j])
                deviation = x[i, j] - first[j] if present else 0.0
                count[j] += present
                sums[j] += deviation
                squares[j] += deviation * deviation
        mean, std = first + sums / count, np.sqrt(squares / count - (sums / count) ** 2)
        scale = 1 / std
        for i in range(height):
            for j in range(width):
                y[i, j] = (x[i, j] - mean[j]) * scale[j]
        return mean, std, y

    @staticmethod
    def loop_by_columns(x, y):
        height, width = x.shape
        mean, std = np.empty(width), np.empty(width)
        for j in range(width):
            first = count = total = squares = 0.0
            for i in range(height):
                first = x[i, j]
                if not np.isnan(first):
                    break
            for i in range(height):
                present = not np.isnan(x[i, j])
                deviation = x[i, j] - first if present else 0.0
                count += present
                total += deviation
                squares += deviation * deviation
            mean[j], std[j] = first + total / count, np.sqrt(squares / count - (total / count) ** 2)
            centre, scale = mean[j], 1 / std[j]
            for i in range(height):
                y[i, j] = (x[i, j] - centre) * scale
        return mean, std, y


class Quantise(Reduction):
    """Symmetric int8 quantisation with a scale for each row."""

    # The reference is the unrounded quotient. Near a tie, a reciprocal may give the other neighbour; nowhere else.
    integer_slack = 0.5001

    def __init__(self, shape):
        x = data.uniform(shape, -8, 8)
        x *= data.uniform((shape[0], 1), 0.5, 2, seed=1)
        self.arrays, self.results = (x,), [(shape, np.int8), ((shape[0], 1), f32)]

    @staticmethod
    def formula(x):
        scale = np.abs(x).max(-1, keepdims=True) / 127
        return np.rint(x / scale).astype(np.int8), scale

    def reference(self, x):
        _, scale = self.formula(x)
        return x / scale, scale

    def numpy(self, x):
        scale = np.maximum(x.max(-1, keepdims=True), -x.min(-1, keepdims=True)) / 127
        y = x * (1 / scale)
        return np.rint(y, out=y).astype(np.int8), scale

    def torch(self, torch, x):
        y = x.abs()
        scale = y.amax(-1, keepdim=True).div_(127)
        return torch.mul(x, 1 / scale, out=y).round_().to(torch.int8), scale

    def jax(self, jax, x):
        scale = abs(x).max(-1, keepdims=True) / 127
        return jax.numpy.rint(x * (1 / scale)).astype(np.int8), scale

    @staticmethod
    def loop(x):
        bits, y, scale = x.view(np.int32), np.empty(x.shape, np.int8), np.empty((len(x), 1), f32)
        for i in range(len(x)):
            top = np.int32(0)
            for j in range(x.shape[1]):
                top = max(top, np.int32(bits[i, j] & 0x7FFFFFFF))  # numba vectorises a maximum only of integers
            scale[i, 0] = np.int32(top).view(f32) / f32(127)
            gain = f32(1) / scale[i, 0]
            for j in range(x.shape[1]):
                y[i, j] = np.int32(np.rint(x[i, j] * gain))
        return y, scale


class Clips(Reduction):
    """Log-mel for a batch, with a floor below each clip's own maximum."""

    onnx = f"log(maximum(m, maximum(ReduceMax(m, [1, 2]) * 1e-8, 1e-10))) * {0.25 / math.log(10)} + 1"

    def __init__(self, shape):
        m = data.tiled(10 ** data.uniform(shape, -12, 2).ravel(), shape)
        m *= 10 ** data.uniform((shape[0], 1, 1), -2, 0, seed=1)
        self.arrays, self.results = (m,), [(shape, f32)]

    @staticmethod
    def formula(m):
        logs = np.log10(np.maximum(m, 1e-10))
        return (np.maximum(logs, logs.max(axis=(1, 2), keepdims=True) - 8) + 4) / 4

    # The logarithm is monotonic, so the peers put the floor on its argument and save a pass.

    def numpy(self, m):
        result = np.empty_like(m)
        for clip, y in zip(m, result):
            np.clip(clip, max(clip.max() * 1e-8, 1e-10), np.inf, out=y)
            np.log10(y, out=y)
            y *= 0.25
            y += 1
        return result

    def torch(self, torch, m):
        floor = m.amax((1, 2), keepdim=True).mul_(1e-8).clamp_min_(1e-10)
        return m.clamp_min(floor).log_().mul_(0.25 / math.log(10)).add_(1)

    def jax(self, jax, m):
        floor = (m.max((1, 2), keepdims=True) * 1e-8).clip(min=1e-10)
        return jax.numpy.log10(m.clip(min=floor)) * 0.25 + 1

    @staticmethod
    def loop(m):
        clips = m.reshape(len(m), -1)
        bits, y = clips.view(np.int32), np.empty_like(clips)
        for i in range(len(clips)):
            top = np.int32(0)
            for j in range(clips.shape[1]):
                top = max(top, bits[i, j])  # powers are not negative, so their bits are in the same order
            floor = max(np.int32(top).view(f32) * f32(1e-8), f32(1e-10))
            for j in range(clips.shape[1]):
                y[i, j] = np.log(max(clips[i, j], floor)) * f32(0.25 / math.log(10)) + f32(1)
        return y.reshape(m.shape)
