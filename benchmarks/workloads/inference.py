"""Element-wise steps inside and after a model."""

import math

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.timing import Form
from benchmarks.workloads.base import Workload, prange

f32 = np.float32
TANH_SCALE = math.sqrt(2 / math.pi)


class Splade(Workload):
    numexpr = "log1p(maximum(x, 0)) * mask"
    onnx = "log1p(Relu(x)) * Cast(mask, to=1)"

    def __init__(self, shape):
        self.arrays = (data.uniform(shape, -8, 8), data.uniform((*shape[:-1], 1), 0.8, 2, np.int64))

    @staticmethod
    def formula(x, mask):
        return np.log1p(np.maximum(x, 0)) * mask

    def numpy(self, x, mask):
        y = np.clip(x, 0, np.inf)
        return np.multiply(np.log1p(y, out=y), mask.astype(f32), out=y)

    def torch(self, torch, x, mask):
        return x.relu().log1p_().mul_(mask)

    def jax(self, jax, x, mask):
        return jax.numpy.log1p(jax.nn.relu(x)) * mask.astype(f32)

    @staticmethod
    def loop(x, mask, y):
        for n in prange(x.shape[0]):
            for i in range(x.shape[1]):
                weight = f32(mask[n, i, 0])
                for j in range(x.shape[2]):
                    y[n, i, j] = np.log1p(max(x[n, i, j], f32(0))) * weight
        return y


class BiasGelu(Workload):
    numexpr = f"0.5 * (x + b) * (1 + tanh({TANH_SCALE} * (x + b) * (1 + 0.044715 * (x + b) * (x + b))))"
    onnx = "Gelu(x + b, approximate='tanh')"

    def __init__(self, shape):
        self.arrays = (data.uniform(shape, -4, 4), data.uniform(shape[-1], -1, 1, seed=1))

    @staticmethod
    def formula(x, b):
        h = x + b
        return 0.5 * h * (1 + np.tanh(TANH_SCALE * (h + 0.044715 * h * h * h)))

    def numpy(self, x, b):
        h = x + b
        y = h * h
        y *= 0.044715 * TANH_SCALE
        y += TANH_SCALE
        y *= h
        np.tanh(y, out=y)
        y += 1
        y *= 0.5
        y *= h
        return y

    def torch(self, torch, x, b):
        return torch._C._nn.gelu_(x + b, approximate="tanh")

    def jax(self, jax, x, b):
        return jax.nn.gelu(x + b, approximate=True)

    @staticmethod
    def loop(x, b, y):
        for i in prange(x.shape[0]):
            for j in range(x.shape[1]):
                h = x[i, j] + b[j]
                y[i, j] = h / (f32(1) + np.exp(f32(-2 * TANH_SCALE) * (h + f32(0.044715) * h * h * h)))
        return y


class Swiglu(Workload):
    builtin = staticmethod(actkit.swiglu)
    numexpr = "g / (1 + exp(-g)) * u"

    def __init__(self, shape, dtype="float32"):
        self.dtype, self.half = np.dtype(dtype), shape[1] // 2
        self.arrays = (data.uniform(shape, -8, 8, self.dtype),)
        gate = f"Slice(g, [0], [{self.half}], [1])"
        self.onnx = f"Sigmoid({gate}) * {gate} * Slice(g, [{self.half}], [{shape[1]}], [1])"

    @staticmethod
    def formula(g, u):
        return g / (1 + np.exp(-g)) * u

    def views(self, x):
        return x[:, : self.half], x[:, self.half :]

    def numpy(self, g, u):
        g = g.astype(f32, copy=False)
        y = np.negative(g)
        np.exp(y, out=y)
        y += 1
        np.divide(g, y, out=y)
        y *= u
        return y.astype(self.dtype, copy=False)

    def torch(self, torch, g, u):
        return torch.nn.functional.silu(g).mul_(u)

    def jax(self, jax, x):
        g, u = (half.astype(f32) for half in self.views(x))
        return (jax.nn.silu(g) * u).astype(self.dtype)

    @staticmethod
    def loop(x, y):
        half = y.shape[1]
        for i in prange(y.shape[0]):
            for j in range(half):
                y[i, j] = x[i, j] / (f32(1) + np.exp(-x[i, j])) * x[i, half + j]
        return y


class Sigmoid(Workload):
    builtin = staticmethod(actkit.sigmoid)
    numexpr = "1 / (1 + exp(-x))"
    onnx = "Sigmoid(x)"

    @staticmethod
    def formula(x):
        return 1 / (1 + np.exp(-x))

    def numpy(self, x):
        y = np.negative(x)
        np.exp(y, out=y)
        y += 1
        return np.reciprocal(y, out=y)

    def forms_of_numpy(self):
        expit, (x,) = peers.numpy_names()["expit"], self.operands
        return [self.enter_numpy, lambda: Form(lambda: expit(x))]

    def torch(self, torch, x):
        return x.sigmoid()

    def jax(self, jax, x):
        return jax.nn.sigmoid(*self.views(x))

    @staticmethod
    def loop(x, y):
        for i in range(x.size):
            y[i] = f32(1) / (f32(1) + np.exp(-x[i]))
        return y


class YoloScores(Sigmoid):
    onnx = "Sigmoid(Slice(x, [5], [85], [-1]))"

    def views(self, p):
        return (p[..., 5:],)

    @staticmethod
    def loop(p, y):
        boxes, scores = p.reshape(-1, p.shape[-1]), y.reshape(-1, y.shape[-1])
        for i in prange(len(boxes)):
            for j in range(scores.shape[1]):
                scores[i, j] = f32(1) / (f32(1) + np.exp(-boxes[i, j + 5]))
        return y


class InPlace(Workload):
    """JAX and the model runtimes cannot write to a view. They return another array, and are spared writing it back."""

    consumes_input = True

    def __init__(self, *arrays):
        self.arrays = arrays
        self.original = self.operands[0].copy()

    def reset(self):
        self.operands[0][...] = self.original

    def keywords(self, *views):
        return {"inplace": True}

    def new(self):
        return self.operands[0]

    def plain(self, x, *others):
        x[...] = self.formula(x, *others)
        return x


class YoloBoxes(InPlace):
    numexpr = "exp(x) * stride"
    onnx = "exp(Slice(x, [2], [4], [-1])) * Cast(stride, to=1)"

    def __init__(self, shape):
        super().__init__(data.uniform(shape, -3, 3), 8 << data.uniform((*shape[:-1], 1), 0, 3, np.int64))

    @staticmethod
    def formula(x, stride):
        return np.exp(x) * stride

    def views(self, p, stride):
        return p[..., 2:4], stride

    def numpy(self, x, stride):
        stride = stride[..., 0].astype(f32)
        for column in (x[..., 0], x[..., 1]):  # an inner loop of two is NumPy's worst
            np.multiply(np.exp(column), stride, out=column)
        return x

    def torch(self, torch, x, stride):
        return torch.mul(x.contiguous().exp_(), stride, out=x)

    def torch_to_compile(self, torch, x, stride):
        return x.copy_(x.exp() * stride)

    def jax(self, jax, p, stride):
        return jax.numpy.exp(p[..., 2:4]) * stride.astype(f32)

    @staticmethod
    def loop(p, stride, y):
        for i in prange(p.shape[1]):
            for j in range(2):
                y[0, i, j] = np.exp(p[0, i, j + 2]) * f32(stride[0, i, 0])
        return y


class BiasRelu(InPlace):
    dtype = np.dtype(np.float64)
    numexpr = "maximum(x + b, 0)"
    onnx = "maximum(x + b, 0)"

    def __init__(self, shape):
        super().__init__(data.uniform(shape, -4, 4, float), data.uniform(shape[-1], -1, 1, float, seed=1))

    @staticmethod
    def formula(x, b):
        return np.maximum(x + b, 0)

    def numpy(self, x, b):
        return np.clip(np.add(x, b, out=x), 0, np.inf, out=x)

    def torch(self, torch, x, b):
        return x.add_(b).relu_()

    def jax(self, jax, x, b):
        return jax.nn.relu(x + b)

    @staticmethod
    def loop(x, b, y):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                x[i, j] = max(x[i, j] + b[j], 0.0)
        return x
