"""Cases for `actkit.fuse`: other libraries' functions as they are, and what recording their steps costs."""

import copy
import functools
import warnings

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.peers import compilers
from benchmarks.problem import Problem, scaled_error
from benchmarks.timing import Form, Unsupported, WrongResult
from reference.existing import EXISTING

quietly = functools.partial(warnings.catch_warnings, action="ignore")


class Wrapped(Problem):
    """The plain function's result is the true one. It is computed from float32 data, so errors are in ULP of that."""

    def __init__(self, name):
        try:
            self.function = EXISTING[name].load()
        except ImportError as error:
            raise Unsupported(f"{error.name} is not installed") from None
        self.args, self.keywords = EXISTING[name].new_arguments()
        self.consumes_input, self.originals = EXISTING[name].writes, copy.deepcopy(self.args)
        with quietly():
            self.true = [part.copy() for part in self.parts(self.function(*self.args, **self.keywords))]
        self.traffic = sum(each.nbytes for each in (*self.args, *self.true) if isinstance(each, np.ndarray))

    def parts(self, result):
        return [*map(np.asarray, self.args if result is None else result if isinstance(result, list) else [result])]

    def reset(self):
        for array, original in zip(self.args, self.originals) if self.consumes_input else ():
            array[...] = original

    def error(self, result):
        dtypes = [np.float32 if true.dtype.kind == "f" else true.dtype for true in self.true]
        return max(scaled_error(*each) for each in zip(result, self.true, dtypes, strict=True))

    def form(self, function):
        return Form(functools.partial(function, *self.args, **self.keywords), self.parts, quietly)

    def enter_actkit(self):
        return self.form(actkit.fuse(self.function))

    def enter_plain(self):
        return self.form(self.function)

    def enter_torch_compile(self):
        return self.if_it_compiles(compilers.torch_compile(self.function))

    def enter_numba(self):
        import numba

        return self.if_it_compiles(numba.njit(self.function, fastmath=peers.NUMBA_FASTMATH, error_model="numpy"))

    def if_it_compiles(self, function):
        form = self.form(function)
        try:
            with quietly():
                form.call()
        except Exception:
            raise Unsupported("it cannot compile the function as it is") from None
        return form


ROUNDS = 50  # of two steps each, which is too few for the chain to be cut


def operators(x, y, is_wanted):
    for _ in range(ROUNDS):
        x = x * 0.5 + y
    return x if is_wanted else None


def ufuncs(x, y, is_wanted):
    for _ in range(ROUNDS):
        x = np.maximum(np.abs(x), y)
    return x if is_wanted else None


def in_place(x, y, is_wanted):
    for at in range(ROUNDS):
        if not at:  # a copy made before the loop would be computed when the loop starts
            x = x.copy()
        x *= 0.5
        x += y
    return x if is_wanted else None


class Recording(Problem):
    """A chain whose result is dropped, so that it is recorded and never computed. The time is that of one step.

    Its arrays are so large that `fuse` never decides to run it plainly.
    """

    calls, traffic = 2 * ROUNDS, 0

    def __init__(self, function):
        self.function, self.arrays = function, [data.uniform(1 << 18, -1, 1, seed=seed) for seed in (0, 1)]

    def enter_actkit(self):
        fused = actkit.fuse(self.function)
        return Form(functools.partial(fused, *self.arrays, False), lambda _: fused(*self.arrays, True))

    def enter_np_add(self):
        x = data.uniform(16, -1, 1)

        def steps(add=np.add):
            for _ in range(ROUNDS):
                add(add(x, x), x)

        return Form(steps)

    def error(self, result):
        if not np.array_equal(result, self.function(*self.arrays, True)):
            raise WrongResult("the chain's bits are not NumPy's")
        return 0.0


class SmallCall(Recording):
    """A function that does nothing, so that its time is what `fuse` adds to a call on small arrays."""

    def __init__(self):
        super().__init__(lambda x, y, is_wanted: x)
        self.arrays = [array[:16] for array in self.arrays]

    def enter_actkit(self):
        fused, (x, y) = actkit.fuse(self.function), self.arrays

        def calls():
            for _ in range(ROUNDS):
                result = fused(fused(x, y, True), y, True)
            return result

        return Form(calls)


def chain(x, mean):
    """For the memory suite."""
    x = np.asarray(x, np.float32) / 255
    if np.any(x < 0):
        raise ValueError("negative")
    y = np.sqrt(x) - mean
    y[y < 0] *= 0.1
    return np.clip(y * y + x, 0, 1)


WRAPPED = {name: functools.partial(Wrapped, name) for name in EXISTING}
RECORDING = {f"step/{each.__name__}": functools.partial(Recording, each) for each in (operators, ufuncs, in_place)}
RECORDING["small_call"] = SmallCall
