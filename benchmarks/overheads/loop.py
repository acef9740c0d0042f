"""A loop of calls that is timed whole, as one call is too short to time beside the work of changing its arguments."""

import collections

import numpy as np

from benchmarks.problem import Problem, require_shape, scaled_error
from benchmarks.timing import Form, WrongResult


class Loop(Problem):
    """A subclass gives the arguments of every call, and the function that users write."""

    inputs: list  # a tuple of arguments for each call
    formula: staticmethod  # plain NumPy; on float64 arguments it is also the reference
    kernel: staticmethod
    dtype = np.dtype(np.float32)

    @property
    def calls(self):
        return len(self.inputs)

    @property
    def traffic(self):
        """The mean over the calls. Every result has the shape of the first argument."""
        read = sum(np.asarray(argument).nbytes for arguments in self.inputs for argument in arguments)
        written = sum(np.asarray(x).size for x, *_ in self.inputs) * self.dtype.itemsize
        return (read + written) // self.calls

    def results(self, inputs):
        """actkit's results, one by one. A subclass that needs keywords spells the call out, as a wrapper takes time."""
        return apply(self.kernel, inputs)

    def enter_actkit(self):
        return looping(lambda: self.results(self.inputs))

    def enter_plain(self):
        return looping(lambda: apply(self.formula, self.inputs))

    def error(self, results):
        """Every call is checked: a plan that is wrongly reused may spoil only one shape or number."""
        errors = [self.error_of_call(result, arguments) for arguments, result in zip(self.inputs, results)]
        if len(errors) != self.calls:
            raise WrongResult(f"{len(errors)} results of {self.calls} calls")
        return max(errors)

    def error_of_call(self, result, arguments):
        result = np.asarray(result)
        true = np.asarray(self.formula(*(np.asarray(argument).astype(float) for argument in arguments)))
        require_shape(result, true.shape)
        return scaled_error(result.ravel(), true.ravel(), self.dtype) if true.size else 0.0


def apply(function, inputs):
    return (function(*arguments) for arguments in inputs)


def looping(results):
    """A form of `results()`, an iterator that makes a call for each item.

    The timed pass drops each result at once, as keeping them would time page faults. So the check makes its own pass.
    """
    return Form(lambda: collections.deque(results(), maxlen=0), read=lambda _: results())
