"""Polars and Arrow: a table of one row beside a round trip through NumPy, and embeddings beside their plain array."""

from functools import partial

import numpy as np

import actkit
from benchmarks import data
from benchmarks.problem import Problem, require_library, require_type, scaled_error
from benchmarks.timing import WrongResult

NAMES = [f"c{at}" for at in range(40)]


class OneRow(Problem):
    """`tanh` of 40 float32 columns. Each round trip is the quickest spelling that its library has."""

    def __init__(self, library):
        values, module = data.uniform((1, len(NAMES)), -4, 4), require_library(library)
        self.true, self.traffic = np.tanh(values.astype(float)), 2 * values.nbytes
        self.x = x = (module.DataFrame if library == "polars" else module.table)(dict(zip(NAMES, values.T)))
        round_trips = {
            "polars": lambda: type(x)(np.tanh(x.to_numpy()), x.columns, orient="row"),
            "pyarrow": lambda: x.from_arrays([*np.tanh(x.to_batches()[0].to_tensor().to_numpy()).T], schema=x.schema),
        }
        self.enter("actkit", actkit.tanh, x)
        self.enter("plain", round_trips[library])

    def read(self, result):
        require_type(result, type(self.x))
        if result.schema != self.x.schema:
            raise WrongResult("other columns than the input's")
        return np.asarray(result)


class Embeddings(Problem):
    """`l2_normalize` of 50,000 vectors of 384. With `has_nulls`, a tenth of them are null."""

    def __init__(self, library, chunks, has_nulls):
        pa, self.values = require_library("pyarrow"), data.uniform((50_000, 384), -4, 4)
        self.traffic, self.nulls = 2 * self.values.nbytes, (np.arange(len(self.values)) % 10 == 3) & has_nulls
        whole = pa.FixedSizeListArray.from_arrays(pa.array(self.values.ravel()), 384, mask=pa.array(self.nulls))
        length = len(whole) // chunks
        self.x = pa.chunked_array([whole.slice(at, length) for at in range(0, len(whole), length)])
        if library == "polars":
            self.x = require_library(library).from_arrow(self.x, rechunk=False)
        self.enter("actkit", actkit.l2_normalize, self.x)
        self.enter("array", actkit.l2_normalize, self.values)

    def read(self, result):
        require_type(result, type(self.x))
        if not np.array_equal(result.is_null().to_numpy(), self.nulls):
            raise WrongResult("other null rows than the input's")
        return np.stack(result.to_numpy()[~self.nulls])

    def error(self, result):
        rows = self.values[~self.nulls][::97].astype(float)
        return scaled_error(result[::97], rows / np.linalg.norm(rows, axis=1, keepdims=True), np.float32)


LIBRARIES = {"polars": "polars", "arrow": "pyarrow"}
TABLES = {f"one_row/{name}": partial(OneRow, library) for name, library in LIBRARIES.items()}
TABLES |= {
    f"embeddings/{name}/{form}": partial(Embeddings, library, chunks, has_nulls)
    for name, library in LIBRARIES.items()
    for form, chunks, has_nulls in [("whole", 1, False), ("chunked", 5, False), ("nulls", 1, True)]
}
