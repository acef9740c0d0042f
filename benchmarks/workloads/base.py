"""A chain of steps from real code, with a new result on each call."""

import functools
import inspect
import math

import numpy as np

import actkit
from benchmarks import data, peers
from benchmarks.peers import compilers
from benchmarks.problem import ModelProblem, each, require_count, require_shape, scaled_error, written_out
from benchmarks.timing import Form

prange = range  # numba's own takes its place when a loop is compiled
compiled = functools.cache(actkit.kernel)  # a workload's variants share one kernel


def parts(result):
    return result if isinstance(result, tuple) else (result,)


class Workload(ModelProblem):
    """A subclass gives the data, the function that users write, and each peer's best form of it.

    NumPy, torch and numexpr are given the views. The others do better on the whole arrays.
    """

    arrays: tuple
    formula: staticmethod  # plain NumPy, which actkit also runs unchanged
    order = "K"
    integer_slack = 1.001  # how far an integer result may lie from the reference
    builtin = None  # where actkit has this very function
    numexpr = ""
    onnx = ""  # for ONNX Runtime, OpenVINO and LiteRT

    def __init__(self, shape):
        self.arrays = (data.uniform(shape, -8, 8),)

    def views(self, *arrays):
        return arrays

    def keywords(self, *views):
        """The call keywords that actkit needs."""
        return {}

    def constants(self):
        """What the peers may work out beforehand, by the name it has in their formulas."""
        return {}

    @functools.cached_property
    def operands(self):
        return self.views(*self.arrays)

    @functools.cached_property
    def shape(self):
        return np.broadcast_shapes(*(view.shape for view in self.operands))

    @functools.cached_property
    def results(self):
        """The shape and type of each result."""
        return [(self.shape, self.dtype)]

    @property
    def traffic(self):
        written = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self.results)
        return sum(view.nbytes for view in self.operands) + written

    probes = staticmethod(data.probes)

    @functools.cached_property
    def true(self):
        """Each result at its probes. An element-wise formula need only be worked out there."""
        probes = self.probes(self.shape)
        self.reset()
        return [self.formula(*(np.broadcast_to(v, self.shape)[probes].astype(float) for v in self.operands))]

    def error(self, result):
        require_count(parts(result), len(self.results))
        probed = []  # copied first, as working out the true values restores an input that was written in place
        for part, (shape, _) in zip(parts(result), self.results):
            require_shape(part, shape)
            probed.append(np.array(part[self.probes(shape)]))
        checks = zip(probed, self.true, self.results)
        return max(scaled_error(part, true, dtype, self.integer_slack) for part, true, (_, dtype) in checks)

    def named(self, arrays):
        return dict(zip(inspect.signature(self.formula).parameters, arrays))

    def new(self):
        return np.empty(self.shape, self.dtype, "F" if self.order == "F" else "C")

    def kernel_call(self, views):
        kernel = self.builtin or compiled(self.formula)
        return functools.partial(kernel, *views, **self.keywords(*views))

    def enter_actkit(self):
        return Form(self.kernel_call(self.operands))

    def enter_fast(self):
        call = self.kernel_call(self.operands)
        return Form(written_out(call.func, *call.args, **call.keywords, precision="fast"))

    def plain(self, *views):
        return self.formula(*views).astype(self.dtype, self.order, copy=False)

    def enter_plain(self):
        return Form(functools.partial(self.plain, *self.operands))

    def enter_numpy(self):
        return Form(functools.partial(self.numpy, *self.operands), self.read)

    def torch_operands(self):
        return self.views(*map(peers.to_torch, self.arrays))

    def enter_torch(self):
        call = functools.partial(self.torch, peers.load_torch(), *self.torch_operands())
        return Form(call, lambda result: self.read(peers.from_torch(result)))

    def torch_to_compile(self, torch, *tensors):
        """The eager form serves, unless it has steps that would keep Inductor from making one graph or one loop."""
        return self.torch(torch, *tensors)

    def enter_torch_compile(self):
        torch = peers.load_torch()
        form = compilers.torch_compile_form(lambda *xs: self.torch_to_compile(torch, *xs), self.torch_operands())
        return Form(form.call, lambda result: self.read(form.read(result)))

    def whole_arrays(self):
        """The arrays in C order, as the libraries without strides would hold them."""
        return [array if array.flags.c_contiguous else array.T for array in self.arrays]

    def reading(self, form):
        return Form(form.call, lambda result: self.read(form.read(result)))

    def enter_jax(self):
        return self.reading(peers.jax_form(functools.partial(self.jax, peers.load_jax()), self.whole_arrays()))

    def model_form(self, runtime):
        arrays, dtype = self.named(self.whole_arrays()), self.working_type()
        return self.reading(runtime(self.onnx, arrays, dtype, constants=self.constants()))

    def model_forms(self, *runtimes):
        return each(self.model_form, *runtimes) if self.onnx else []

    def working_type(self):
        return np.dtype(np.float64 if self.dtype == np.float64 else np.float32)

    def forms_of_numexpr(self):
        def build(text):
            peers.require_wide_floats(self.dtype)
            function = peers.numexpr_function(text, self.named(self.operands) | self.constants(), self.working_type())
            return Form(lambda: function(out=self.new()))

        return each(build, self.numexpr)

    def enter_numba(self):
        peers.require_wide_floats(self.dtype)
        loop, arrays = peers.numba_function(self.loop), self.whole_arrays()
        return Form(lambda: loop(*arrays, self.new()))


class Reducing(Workload):
    """One with a reduction, so that the true values need the whole of the data."""

    def reference(self, *arrays):
        return self.formula(*arrays)

    @functools.cached_property
    def true(self):
        whole = self.reference(*(view.astype(float, copy=False) for view in self.operands))
        return [part[self.probes(part.shape)] for part in parts(whole)]
