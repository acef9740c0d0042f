"""Chains with a reduction in the middle. numexpr has no form of these."""

import functools

import numpy as np

import actkit
from benchmarks import data
from benchmarks.workloads.base import Reducing, prange

f32 = np.float32


class LogMel(Reducing):
    LOGS = "log(maximum(Slice(m, [0], [-1], [1]), 1e-10)) * 0.4342944819032518"
    onnx = f"(maximum({LOGS}, ReduceMax({LOGS}) - 8) + 4) * 0.25"

    def __init__(self, shape):
        self.arrays = (data.tiled(10 ** data.uniform(shape, -12, 2).ravel(), shape),)

    @staticmethod
    def formula(m):
        logs = np.log10(np.maximum(m, 1e-10))
        return (np.maximum(logs, logs.max() - 8) + 4) / 4

    def views(self, m):
        return (m[:, :-1],)

    def numpy(self, m):
        y = np.clip(m, 1e-10, np.inf)
        np.log10(y, out=y)
        np.clip(y, y.max() - 8, np.inf, out=y)
        y += 4
        y *= 0.25
        return y

    def torch(self, torch, m):
        y = m.clamp_min(1e-10).log10_()
        return y.clamp_min_(y.max().item() - 8).add_(4).mul_(0.25)

    def torch_to_compile(self, torch, m):
        logs = m.clamp_min(1e-10).log10()
        return (logs.maximum(logs.max() - 8) + 4) * 0.25

    def jax(self, jax, m):
        logs = jax.numpy.log10(m[:, :-1].clip(min=1e-10))
        return (logs.clip(min=logs.max() - 8) + 4) / 4

    @staticmethod
    def loop(m, y):
        top = f32(-np.inf)
        for i in range(y.shape[0]):
            for j in range(y.shape[1]):
                y[i, j] = np.log10(max(m[i, j], f32(1e-10)))
                top = max(top, y[i, j])
        for i in range(y.shape[0]):
            for j in range(y.shape[1]):
                y[i, j] = (max(y[i, j], top - f32(8)) + f32(4)) * f32(0.25)
        return y


class Softmax(Reducing):
    builtin = staticmethod(actkit.softmax)
    onnx = "Softmax(x)"

    @staticmethod
    def formula(x):
        e = np.exp(x - x.max(axis=-1, keepdims=True))
        return e / e.sum(axis=-1, keepdims=True)

    def numpy(self, x, out=None):
        y = np.subtract(x, x.max(axis=-1, keepdims=True), out=out)
        np.exp(y, out=y)
        y *= 1 / np.einsum("...i->...", y)[..., None]
        return y

    def torch(self, torch, x):
        return x.softmax(-1)

    def jax(self, jax, x):
        return jax.nn.softmax(x)

    @staticmethod
    def loop(x, y):
        rows, results = x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1])
        for i in prange(len(rows)):
            top, total = f32(-np.inf), f32(0)
            for j in range(rows.shape[1]):
                top = max(top, rows[i, j])
            for j in range(rows.shape[1]):
                results[i, j] = np.exp(rows[i, j] - top)
                total += results[i, j]
            for j in range(rows.shape[1]):
                results[i, j] /= total
        return y


class MaskedSoftmax(Softmax):
    """Attention scores under a causal mask; 2-D scores have a fifth of their classes masked."""

    builtin = None
    onnx = "Softmax(s * 0.125 + mask)"

    def __init__(self, shape):
        if len(shape) == 3:
            mask = np.triu(np.full(shape[1:], -np.inf, f32), 1)
        else:
            mask = np.where(np.arange(shape[-1]) % 5 == 4, -np.inf, 0).astype(f32)[None]
        self.arrays = (data.uniform(shape, -64, 64), mask)

    @staticmethod
    def formula(s, mask):
        return Softmax.formula(s / 8 + mask)

    def numpy(self, s, mask):
        y = s * 0.125
        y += mask
        return super().numpy(y, out=y)

    def torch(self, torch, s, mask):
        y = torch.add(mask, s, alpha=0.125)
        return torch.softmax(y, -1, out=y)

    def jax(self, jax, s, mask):
        return jax.nn.softmax(s / 8 + mask)

    @staticmethod
    def loop(s, mask, y):
        rows, results = s.reshape(-1, s.shape[-1]), y.reshape(-1, s.shape[-1])
        for i in prange(len(rows)):
            top, total, row_mask = f32(-np.inf), f32(0), mask[np.intp(i) % len(mask)]
            for j in range(rows.shape[1]):
                results[i, j] = rows[i, j] * f32(0.125) + row_mask[j]
                top = max(top, results[i, j])
            for j in range(rows.shape[1]):
                results[i, j] = np.exp(results[i, j] - top)
                total += results[i, j]
            for j in range(rows.shape[1]):
                results[i, j] /= total
        return y


class LayerNorm(Reducing):
    onnx = "LayerNormalization(x, weight, bias)"

    def __init__(self, shape):
        self.arrays = (data.uniform(shape, -6, 8), *(data.uniform(shape[-1], 0.5, 1.5, seed=seed) for seed in (1, 2)))

    def kernel_call(self, views):
        return functools.partial(actkit.layer_norm, views[0], weight=views[1], bias=views[2])

    @staticmethod
    def formula(x, weight, bias):
        mean, variance = x.mean(axis=-1, keepdims=True), x.var(axis=-1, keepdims=True)
        return (x - mean) / np.sqrt(variance + 1e-5) * weight + bias

    def numpy(self, x, weight, bias):
        y = x - x.mean(axis=-1, keepdims=True)
        y *= 1 / np.sqrt(np.vecdot(y, y)[:, None] / x.shape[-1] + 1e-5)
        y *= weight
        y += bias
        return y

    def torch(self, torch, x, weight, bias):
        return torch.layer_norm(x, weight.shape, weight, bias)

    def jax(self, jax, x, weight, bias):
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight + bias

    @staticmethod
    def loop(x, weight, bias, y):
        length = x.shape[1]
        for i in prange(x.shape[0]):
            total = squares = f32(0)
            for j in range(length):
                total += x[i, j]
            mean = total / f32(length)
            for j in range(length):
                squares += (x[i, j] - mean) * (x[i, j] - mean)
            scale = f32(1 / np.sqrt(squares / length + 1e-5))
            for j in range(length):
                y[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]
        return y


class RmsNorm(Reducing):
    onnx = "RMSNormalization(x, weight, epsilon=1e-6)"

    def __init__(self, shape):
        self.arrays = (data.uniform(shape, -8, 8), data.uniform(shape[-1], 0.5, 1.5, seed=1))

    def kernel_call(self, views):
        return functools.partial(actkit.rms_norm, views[0], weight=views[1])

    @staticmethod
    def formula(x, weight):
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * weight

    def numpy(self, x, weight):
        y = x * (1 / np.sqrt(np.vecdot(x, x)[:, None] / x.shape[-1] + 1e-6))
        y *= weight
        return y

    def torch(self, torch, x, weight):
        # On a CPU, torch.rms_norm makes several temporaries and is slower than this.
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(1e-6).rsqrt_()
        return (x * scale).mul_(weight)

    def jax(self, jax, x, weight):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight

    @staticmethod
    def loop(x, weight, y):
        for i in prange(x.shape[0]):
            squares = f32(0)
            for j in range(x.shape[1]):
                squares += x[i, j] * x[i, j]
            scale = f32(1 / np.sqrt(squares / x.shape[1] + 1e-6))
            for j in range(x.shape[1]):
                y[i, j] = x[i, j] * scale * weight[j]
        return y


class L2Norm(Reducing):
    builtin = staticmethod(actkit.l2_normalize)
    onnx = "LpNormalization(x)"

    @staticmethod
    def formula(x):
        return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)

    def numpy(self, x):
        return x * (1 / np.maximum(np.sqrt(np.vecdot(x, x)), 1e-12))[:, None]

    def torch(self, torch, x):
        return x * torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(1e-12).reciprocal_()

    def jax(self, jax, x):
        return x / jax.numpy.linalg.norm(x, axis=-1, keepdims=True).clip(min=1e-12)

    @staticmethod
    def loop(x, y):
        for i in prange(x.shape[0]):
            squares = f32(0)
            for j in range(x.shape[1]):
                squares += x[i, j] * x[i, j]
            scale = f32(1) / max(np.sqrt(squares), f32(1e-12))
            for j in range(x.shape[1]):
                y[i, j] = x[i, j] * scale
        return y
