"""Images, volumes and tables on their way into a model."""

import tempfile

import numpy as np

from benchmarks import data, peers
from benchmarks.peers import compilers
from benchmarks.timing import Form
from benchmarks.workloads.base import Workload, prange

f32 = np.float32


class Image(Workload):
    """Normalises uint8 pixels by channel. The peers fold the three steps into one product and one sum."""

    order = "C"
    numexpr = "x * scale + shift"

    def __init__(self, shape, layout, dtype="float32"):
        self.dtype, self.layout = np.dtype(dtype), layout
        mean, std = f32(data.IMAGENET_MEAN), f32(data.IMAGENET_STD)
        along = (3, 1, 1) if layout == "chw" else (3,)
        self.arrays = (data.uniform(shape, 0, 256, np.uint8), mean.reshape(along), std.reshape(along))
        self.scale, self.shift = (1 / (255 * std)).reshape(along), (-mean / std).reshape(along)
        # Whole rows of parameters give NumPy and torch a long inner loop.
        self.row_shape = (*shape[:-2], -1)
        self.row_scale, self.row_shift = (np.tile(p.ravel(), shape[-2]) for p in (self.scale, self.shift))

        axes = list(range(len(shape)))
        self.axes = [*axes[:-3], axes[-1], *axes[-3:-1]]
        pixels = {"hwc": "x", "chw": f"Transpose(x, perm={self.axes})", "bgr": "Slice(x, [-1], [-4], [-1], [-1])"}
        self.onnx = f"Cast({pixels[layout]}, to=1) * scale + shift"
        if layout != "chw":
            self.onnx = f"Cast(Reshape({pixels[layout]}, {list(self.row_shape)}), to=1) * row_scale + row_shift"
        if dtype == "float16":
            self.onnx = f"Cast({self.onnx}, to=10)"

    @staticmethod
    def formula(x, mean, std):
        return (x / 255 - mean) / std

    def views(self, x, mean, std):
        if self.layout == "chw":
            return x.swapaxes(-1, -2).swapaxes(-2, -3), mean, std
        return x[..., ::-1] if self.layout == "bgr" else x, mean, std

    def keywords(self, *views):
        return {"dtype": self.dtype, "order": "C"}

    def constants(self):
        return {name: getattr(self, name) for name in ("scale", "shift", "row_scale", "row_shift")}

    def read(self, result):
        return result.reshape(self.shape)

    def numpy(self, x, mean, std):
        if self.layout == "bgr":
            y = np.empty(x.shape, f32)
            for channel in range(3):
                y[..., channel] = x[..., channel]
        else:
            y = x.astype(f32, order="C")
        if self.layout == "chw":
            y *= self.scale
            y += self.shift
        else:
            y = y.reshape(self.row_shape)
            y *= self.row_scale
            y += self.row_shift
        return y.astype(self.dtype, copy=False)

    def torch_operands(self):
        x, scale, shift = self.arrays[0], self.row_scale, self.row_shift
        if self.layout == "chw":
            return self.views(*map(peers.to_torch, (x, self.scale, self.shift)))
        return [peers.to_torch(array) for array in (x, scale, shift)]

    def torch(self, torch, x, scale, shift):
        x = x.flip(-1) if self.layout == "bgr" else x  # torch has no negative strides
        y = x.to(torch.float32, memory_format=torch.contiguous_format)
        y = (y if self.layout == "chw" else y.view(self.row_shape)).mul_(scale).add_(shift)
        return y.half() if self.dtype == np.float16 else y

    def jax(self, jax, *arrays):
        return (self.views(*arrays)[0].astype(f32) * self.scale + self.shift).astype(self.dtype)

    def tables(self):
        """The result for every byte, by channel. As bits, so that float16 needs no support."""
        tables = np.arange(256) * self.scale.reshape(3, 1) + self.shift.reshape(3, 1)
        return tables.astype(self.dtype).view(f"i{self.dtype.itemsize}")

    def enter_opencv(self):
        import cv2

        cv2.setNumThreads(peers.thread_count())
        x, tables = self.arrays[0], self.tables()
        table, rows = np.ascontiguousarray(tables.T[None]), x.reshape(-1, *x.shape[-2:])

        def planar():
            y = np.empty(self.shape, tables.dtype)
            for image, planes in zip(x.reshape(-1, *x.shape[-3:]), y.reshape(-1, *y.shape[-3:])):
                for channel, channel_table, plane in zip(cv2.split(image), tables, planes):
                    cv2.LUT(channel, channel_table, plane)
            return y

        calls = {"hwc": lambda: cv2.LUT(rows, table), "chw": planar}
        calls["bgr"] = lambda: cv2.LUT(cv2.cvtColor(rows, cv2.COLOR_BGR2RGB), table)
        return Form(calls[self.layout], lambda result: self.read(result.view(self.dtype)))

    def enter_numba(self):
        x, tables = self.arrays[0], self.tables()
        planar = self.layout == "chw"
        loop = peers.numba_function(look_up_planes if planar else look_up_pixels)
        pixels = x.reshape(-1, x.shape[-3] * x.shape[-2], 3)
        shape, first = ((len(pixels), 3, pixels.shape[1]) if planar else pixels.shape), 2 * (self.layout == "bgr")
        return Form(
            lambda: loop(pixels, tables, first, np.empty(shape, tables.dtype)),
            lambda result: self.read(result.view(self.dtype)),
        )


def look_up_pixels(x, tables, first, y):
    for n in range(x.shape[0]):
        for i in prange(x.shape[1]):
            y[n, i, 0] = tables[0, x[n, i, first]]
            y[n, i, 1] = tables[1, x[n, i, 1]]
            y[n, i, 2] = tables[2, x[n, i, 2 - first]]
    return y


def look_up_planes(x, tables, first, y):
    for n in range(x.shape[0]):
        for i in prange(x.shape[1]):
            for channel in range(3):
                y[n, channel, i] = tables[channel, x[n, i, channel]]
    return y


SLOPE, INTERCEPT, LOW, HIGH = 1.5, -1024.0, -160.0, 240.0


class CtWindow(Workload):
    """Maps a window of Hounsfield units to [0, 1], or to [0, 255] as uint8."""

    def __init__(self, shape, target="float32"):
        x, self.mapped = data.uniform(shape, 0, 1400, np.int16), None
        self.dtype = np.dtype(np.uint8 if target == "uint8" else f32)
        self.gain = (255 if target == "uint8" else 1) / (HIGH - LOW)
        self.offset = 0.5 * (target == "uint8") - LOW * self.gain  # the peers' casts truncate
        self.numexpr = f"clip(x * {SLOPE} + {INTERCEPT}, {LOW}, {HIGH}) * {self.gain} + {self.offset}"
        self.onnx = self.numexpr.replace("x", "Cast(x, to=1)")
        if target == "uint8":
            self.formula, self.onnx = window_of_bytes, f"Cast({self.onnx}, to=2)"
        if target == "memmap":
            source, self.mapped = mapped_file(shape, np.int16), mapped_file(shape, f32)
            source[...] = x
            x = source
        self.arrays = (x,)

    @staticmethod
    def formula(x):
        return (np.clip(x * SLOPE + INTERCEPT, LOW, HIGH) - LOW) / (HIGH - LOW)

    def reset(self):
        if self.mapped is not None:
            self.mapped[data.probes(self.shape)] = 77

    def keywords(self, x):
        return {"out": self.mapped} if self.mapped is not None and x is self.arrays[0] else {"dtype": self.dtype}

    def new(self):
        return super().new() if self.mapped is None else self.mapped

    def store(self, result):
        self.mapped[...] = result
        return self.mapped

    def reading(self, form):
        """JAX holds its own result, which then has to reach the file."""
        return form if self.mapped is None else Form(lambda: self.store(np.asarray(form.call())))

    def model_form(self, runtime):
        return runtime(self.onnx, self.named(self.arrays), np.dtype(f32), self.mapped)

    def plain(self, x):
        y = self.formula(x)
        if self.mapped is not None:
            return self.store(y)
        return (np.rint(y) if self.dtype == np.uint8 else y).astype(self.dtype)

    def numpy(self, x):
        y, t = self.new(), np.empty(x.shape[1:], f32)
        for source, target in zip(x, y):  # a slice at a time stays in cache
            np.add(np.multiply(source, f32(SLOPE), out=t), INTERCEPT, out=t)
            np.multiply(np.clip(t, LOW, HIGH, out=t), self.gain, out=t)
            np.add(t, self.offset, out=target, casting="unsafe")
        return y

    def torch(self, torch, x):
        y, t = torch.from_numpy(self.new()), torch.empty(x.shape[1:])
        for source, target in zip(x, y):
            t.copy_(source).mul_(SLOPE).add_(INTERCEPT).clamp_(LOW, HIGH).mul_(self.gain).add_(self.offset)
            target.copy_(t)
        return y

    def enter_torch_compile(self):
        def window(x):
            y = (x * SLOPE + INTERCEPT).clamp(LOW, HIGH) * self.gain + self.offset
            return y.byte() if as_bytes else y

        as_bytes, (x,) = self.dtype == np.uint8, self.torch_operands()
        if self.mapped is None:
            return compilers.torch_compile_form(window, [x])
        return compilers.torch_compile_form(lambda x, y: y.copy_(window(x)), [x, peers.to_torch(self.mapped)])

    def jax(self, jax, x):
        return ((x.astype(f32) * SLOPE + INTERCEPT).clip(LOW, HIGH) * self.gain + self.offset).astype(self.dtype)

    def enter_numba(self):
        loop, x = peers.numba_function(window_loop), self.arrays[0].reshape(-1)
        return Form(
            lambda: loop(x, f32(self.gain), f32(self.offset), self.new().reshape(-1)), lambda y: y.reshape(self.shape)
        )


def window_of_bytes(x):
    return CtWindow.formula(x) * 255


def window_loop(x, gain, offset, y):
    for i in prange(x.size):
        y[i] = min(max(f32(x[i]) * f32(SLOPE) + f32(INTERCEPT), f32(LOW)), f32(HIGH)) * gain + offset
    return y


def mapped_file(shape, dtype):
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


CEILING = 900.0


class Tabular(Workload):
    """Standardises skewed float64 columns with gaps. The peers narrow to the result's float32 first."""

    def __init__(self, shape, order):
        x = data.scatter(data.uniform(shape if order == "C" else shape[::-1], -50, 1000, float), np.nan, 0.05)
        x.flags.writeable = False
        self.order, columns = order, shape[1]
        self.arrays = (x if order == "C" else x.T, *(data.uniform(columns, 1, 5, float, seed) for seed in (1, 2)))
        self.along = (columns,) if order == "C" else (columns, 1)
        self.numexpr = f"(log1p(where(x > 0, minimum(x, {CEILING}), 0)) - mean) / std"
        # OpenVINO's Greater is true of NaN, and its Less is not.
        self.onnx = f"(log1p(Where(Less(Cast(0, to=11), x), Min(Cast(x, to=1), {CEILING}), 0)) - centre) * scale"

    @staticmethod
    def formula(x, mean, std):
        return (np.log1p(np.clip(np.nan_to_num(x), 0, CEILING)) - mean) / std

    def keywords(self, *views):
        return {"dtype": self.dtype}

    def constants(self):
        _, mean, std = self.arrays
        return {"centre": f32(mean).reshape(self.along), "scale": f32(1 / std).reshape(self.along)}

    def read(self, result):
        return result if result.shape == self.shape else result.T

    def numpy(self, x, mean, std):
        y = x.astype(f32)
        np.log1p(np.minimum(np.fmax(y, 0, out=y), CEILING, out=y), out=y)
        y -= f32(mean)
        y *= f32(1 / std)
        return y

    def torch(self, torch, x, mean, std):
        return x.float().nan_to_num_().clamp_(0, CEILING).log1p_().sub_(mean.float()).div_(std.float())

    def jax(self, jax, x, mean, std):
        x, (centre, scale) = x.astype(f32), self.constants().values()
        return (jax.numpy.log1p(jax.numpy.where(x > 0, x, 0).clip(max=CEILING)) - centre) * scale

    def enter_numba(self):
        loop, x = peers.numba_function(table_loop), self.whole_arrays()[0]
        centre, scale = (constant.ravel() for constant in self.constants().values())
        return Form(lambda: loop(x, centre, scale, self.order == "F", np.empty(x.shape, f32)), self.read)


def table_loop(x, centre, scale, transposed, y):
    for i in prange(x.shape[0]):
        for j in range(x.shape[1]):
            value, column = f32(x[i, j]), np.intp(i) if transposed else j
            value = min(value, f32(CEILING)) if value > 0 else f32(0)
            y[i, j] = (np.log1p(value) - centre[column]) * scale[column]
    return y
