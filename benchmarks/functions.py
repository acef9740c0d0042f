"""One function of the catalog on contiguous arrays, written to `out`."""

import functools

import ml_dtypes
import numpy as np

from benchmarks import data, peers
from benchmarks.peers import compilers, expressions
from benchmarks.problem import ModelProblem, each, require_shape, scaled_error, written_out
from benchmarks.timing import Form
from reference.catalog import BY_NAME, ulp_error
from reference.spellings import SPELLINGS, Spelling

ULP_SAMPLES = 8192
MPMATH_SAMPLES = 256  # float64 needs a wider reference, which is slow
INFINITE_ERROR = 1e30  # a wrong sign; JSON has no infinity


def special_input(kind, ordinary):
    """Half of the elements, at random places, are of the given kind: the worst case for a branch."""
    info, special = ml_dtypes.finfo(ordinary.dtype), data.tiled(ordinary, ordinary.shape)
    values = {
        "masked": [max(-1e9, float(info.min)), -np.inf],
        "huge": [info.max, info.min, 1e4, -1e4],
        "underflow": [np.log(float(info.smallest_normal)) - 2],  # exp of it is subnormal
        "nan": [np.nan],
        "subnormal": [float(info.smallest_normal) * share for share in (0.5, -0.25, 0.01)],
    }
    return data.scatter(special, np.array(values[kind], ordinary.dtype), 0.5)


class FunctionProblem(ModelProblem):
    def __init__(self, name, dtype, size):
        name, _, kind = name.partition("/")
        self.function = function = BY_NAME[name]
        self.spelling = Spelling(*(text.format(**function.keywords) for text in SPELLINGS[name]))
        self.input_type = np.dtype(dtype)
        self.ordinary = [data.uniform(size, *function.domain, self.input_type, seed) for seed in range(function.arity)]
        self.operands = [special_input(kind, self.ordinary[0]), *self.ordinary[1:]] if kind else self.ordinary
        self.arrays = dict(zip("xy", self.operands))
        self.dtype = np.dtype(bool) if function.boolean else self.input_type
        self.out = data.empty(size, self.dtype)
        self.traffic = sum(array.nbytes for array in (*self.operands, self.out))

        self.probes = data.probes((size,))
        inputs = [operand[self.probes] for operand in self.operands]
        self.true = function.reference(*inputs)
        self.judged = np.abs(inputs[0]).astype(np.float64) <= function.reach if function.reach < np.inf else ...
        wide = self.dtype == np.float64
        self.precise = function.exact(*(x[:MPMATH_SAMPLES] for x in inputs)) if wide else self.true[:ULP_SAMPLES]

    def reset(self):
        self.out[self.probes] = 77

    def error(self, result):
        require_shape(result, self.out.shape)
        result = result[self.probes].astype(self.dtype)
        scaled_error(result[self.judged], self.true[self.judged], self.dtype)  # raises if it is wrong
        bound = self.function.bound
        floor = np.finfo(np.float64 if self.dtype == np.float64 else np.float32).smallest_normal * bound.floored
        errors = ulp_error(result[: len(self.precise)], self.precise, floor=floor, absolute=bound.absolute)
        return min(float(errors.max()), INFINITE_ERROR)

    def kernel_call(self, operands, out, **call):
        return written_out(self.function.kernel, *operands, out=out, **self.function.keywords, **call)

    def enter_actkit(self):
        return Form(self.kernel_call(self.operands, self.out))

    def enter_fast(self):
        return Form(self.kernel_call(self.operands, self.out, precision="fast"))

    def enter_ordinary(self):
        return Form(self.kernel_call(self.ordinary, self.out))

    def enter_tenth(self):
        tenth = slice(self.out.size // 10)
        return Form(self.kernel_call([operand[tenth] for operand in self.operands], self.out[tenth]))

    def enter_np_exp(self):
        exp, x, out = np.exp, self.operands[0], self.out
        return Form(lambda: exp(x, out=out))

    def scratch(self):
        return data.empty(self.out.shape, self.input_type)

    def enter_plain(self):
        function = expressions.as_function(self.spelling.formula, self.arrays, peers.numpy_names())
        return Form(functools.partial(function, *self.operands))

    def forms_of_numpy(self):
        def build(text):
            names, constant = peers.numpy_names(), self.input_type.type
            return Form(expressions.in_steps(text, self.arrays, self.out, names, constant, self.scratch))

        return each(build, self.spelling.formula, self.spelling.numpy)

    def forms_of_torch(self):
        torch = peers.load_torch()
        tensors, out = {name: peers.to_torch(array) for name, array in self.arrays.items()}, peers.to_torch(self.out)
        # Only the bindings beneath torch.nn.functional take `out=`.
        names = vars(torch) | vars(torch._C._nn) | {"isinf": lambda x, out: torch.eq(x.abs(), np.inf, out=out)}

        def build(text):
            as_tensor = functools.partial(torch.tensor, dtype=tensors["x"].dtype)
            constant = as_tensor if text == self.spelling.formula else float
            call = expressions.in_steps(text, tensors, out, names, constant, lambda: peers.to_torch(self.scratch()))
            return Form(call, peers.from_torch)

        return each(build, self.spelling.formula, self.spelling.torch)

    def enter_torch_compile(self):
        torch = peers.load_torch()
        names = vars(torch) | vars(torch._C._nn)
        function = expressions.as_function(self.spelling.torch or self.spelling.formula, self.arrays, names)
        tensors = map(peers.to_torch, (self.out, *self.operands))
        # Inductor turns the copy into the loop's own store.
        return compilers.torch_compile_form(lambda out, *operands: out.copy_(function(*operands)), tensors)

    def enter_jax(self):
        jax = peers.load_jax()
        names = vars(jax.scipy.special) | vars(jax.nn) | vars(jax.numpy)
        function = expressions.as_function(self.spelling.jax or self.spelling.formula, self.arrays, names)
        return peers.jax_form(function, self.operands, self.out)

    def model_forms(self, *runtimes):
        texts, rest = (self.spelling.formula, self.spelling.onnx), (self.arrays, self.input_type, self.out)
        return [functools.partial(runtime, text, *rest) for runtime in runtimes for text in texts if text]

    def enter_numexpr(self):
        peers.require_wide_floats(self.input_type)
        function = peers.numexpr_function(self.spelling.formula, self.arrays, self.input_type)
        return Form(functools.partial(function, out=self.out))

    def enter_numba(self):
        peers.require_wide_floats(self.input_type)
        loop = expressions.as_loop(self.spelling.formula, tuple(self.arrays), self.input_type)
        return Form(functools.partial(peers.numba_function(loop), *self.operands, self.out), lambda _: self.out)
