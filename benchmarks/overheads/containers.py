"""`tanh` of an array that has labels or a mask, beside `np.tanh` of the same object."""

from contextlib import contextmanager
from functools import partial

import numpy as np

import actkit
from benchmarks import data
from benchmarks.problem import Problem, require_library, require_shape, require_type, scaled_error
from benchmarks.timing import Form, WrongResult


class Container(Problem):
    """A subclass has `wrap(values)`. Repeated in place, tanh shrinks as 1/sqrt(calls), far from the subnormals."""

    takes_out = True  # whether np.tanh(x, out=x) works

    def __init__(self, shape, inplace):
        self.values, self.inplace = data.uniform(shape, -4, 4), inplace
        self.traffic = 2 * self.values.nbytes
        self.reset()
        self.probes = data.probes(shape)
        self.true = np.tanh(self.unwrap(self.x)[self.probes].astype(float))

    def unwrap(self, container):
        return np.asarray(container)

    def labels(self, container):
        """Those of pandas; a masked array has none."""
        return [getattr(container, "name", None), *(axis.tolist() for axis in getattr(container, "axes", ()))]

    def reset(self):
        """A new object shares its memory with nothing, so pandas has no cause to copy it before a write."""
        self.x = self.wrap(self.values.copy())

    @contextmanager
    def fresh(self):
        """Every turn starts from the same values, whatever the last one wrote."""
        self.reset()
        yield

    def returning(self, call):
        return Form(call, lambda result: result, self.fresh)

    def overwriting(self, call):
        return Form(call, lambda _: self.x, self.fresh)

    def enter_actkit(self):
        tanh = actkit.tanh
        if self.inplace:
            return self.overwriting(lambda: tanh(self.x, inplace=True))
        return self.returning(lambda: tanh(self.x))

    def forms_of_plain(self):
        """Some libraries are slower with `out=` than without, so in place both run and the faster counts."""
        tanh = np.tanh
        builders = [lambda: self.returning(lambda: tanh(self.x))]
        if self.inplace and self.takes_out:
            builders.append(lambda: self.overwriting(lambda: tanh(self.x, out=self.x)))
        return builders

    def error(self, result):
        original = self.wrap(self.values.copy())
        require_type(result, type(original))
        require_shape(result, original.shape)
        if self.labels(result) != self.labels(original):
            raise WrongResult("other labels than the input's")
        return scaled_error(self.unwrap(result)[self.probes], self.true, np.float32)


class MaskedArray(Container):
    def wrap(self, values):
        return np.ma.array(values, mask=data.scatter(np.zeros(values.shape, bool), True, 0.1))

    def unwrap(self, container):
        return container.filled(np.nan)


class Series(Container):
    def wrap(self, values):
        return require_library("pandas").Series(values, name="signal")


class DataFrame(Container):
    def wrap(self, values):
        return require_library("pandas").DataFrame(values, columns=[f"c{i}" for i in range(values.shape[1])])


class DataArray(Container):
    takes_out = False

    def wrap(self, values):
        return require_library("xarray").DataArray(values, coords={"time": np.arange(values.size)}, dims="time")

    def labels(self, container):
        return [container.dims, {name: index.tolist() for name, index in container.indexes.items()}]


CONTAINERS = {
    f"{name}/{'inplace' if inplace else 'new'}": partial(container, shape, inplace)
    for name, container, shape in [
        ("series", Series, (1000,)),
        ("masked_array", MaskedArray, (1000,)),
        ("data_array", DataArray, (1000,)),
        ("frame/10x10", DataFrame, (10, 10)),
        ("frame/1000x1000", DataFrame, (1000, 1000)),
    ]
    for inplace in (False, True)
}
