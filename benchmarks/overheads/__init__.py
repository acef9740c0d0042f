"""Cases in which the time goes on reaching the compiled loop: new shapes and numbers, odd arguments, containers.

One call is too short to time beside the work of changing its arguments, so a whole loop of calls is timed.
"""

import collections

import numpy as np

import actkit
from benchmarks.problem import Problem, greatest_error, require_type
from benchmarks.timing import Form


def calling(function):
    """A loop: it takes a tuple of arguments for each call, and yields the results one by one.

    A loop that needs keywords spells its call out, as the ones below do, because a wrapper would take time.
    """
    return lambda inputs: (function(*arguments) for arguments in inputs)


def layer_norms(inputs):
    layer_norm = actkit.layer_norm
    return (layer_norm(x, weight=weight, bias=bias) for x, weight, bias in inputs)


def normalized_images(inputs):
    normalize = actkit.normalize
    return (normalize(x, mean=mean, std=std, divisor=255) for x, mean, std in inputs)


class Calls(Problem):
    """`formula` is the plain NumPy function, which on float64 arguments is also the reference. `ours` is actkit's loop.

    Each of the `others` is a further contestant's loop and its inputs, or None to leave that contestant out.
    """

    def __init__(self, formula, ours, inputs, dtype=np.float32, **others):
        self.formula, self.inputs, self.dtype, self.calls = formula, inputs, np.dtype(dtype), len(inputs)
        self.loops = {"actkit": (ours, inputs), "plain": (calling(formula), inputs)} | others
        read = sum(np.asarray(argument).nbytes for arguments in inputs for argument in arguments)
        written = sum(np.asarray(x).size for x, *_ in inputs) * self.dtype.itemsize
        self.traffic = (read + written) // self.calls

    def builders(self, contestant):
        """The timed pass drops each result at once, or it would time page faults. So the check makes its own pass."""
        if not (entry := self.loops.get(contestant.replace(".", "_"))):
            return []
        loop, inputs = entry
        return [lambda: Form(lambda: collections.deque(loop(inputs), maxlen=0), read=lambda _: [*loop(inputs)])]

    def error(self, results):
        """Every call is checked: a plan that is wrongly reused may spoil only one shape or number."""
        if hasattr(self.inputs[0][0], "shape"):
            require_type(results[0], type(self.inputs[0][0]))
        true = [self.formula(*(np.asarray(each).astype(float) for each in arguments)) for arguments in self.inputs]
        return greatest_error(results, true, self.dtype)
