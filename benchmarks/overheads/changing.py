"""Loops in which each call has a shape or a number that none of the last 2,000 had."""

import itertools
import math

import numpy as np

import actkit
from benchmarks import data
from benchmarks.overheads.loop import Loop, looping
from benchmarks.workloads import inference, preprocessing, rows
from benchmarks.workloads.base import compiled

RUNS = 32  # of equal calls in `repeated`: enough to sample the shapes, while under 2% of the calls start a run
LENGTHS = range(100, 2101)
NUMBERS = np.linspace(0.5, 2, 2001).tolist()
# There are 2,000 such shapes only if the size may stray this far from 1,000. Like widths are neighbours.
MATRICES = [
    (height, width) for width in range(8, 626) for height in range(max(2, math.ceil(750 / width)), 1250 // width + 1)
]


class Changing(Loop):
    """Every array is a view of the start of one buffer, so it is in cache, as one that was just computed would be.

    That also gives `repeated` the same footprint: the same buffers, through as many array objects.
    """

    steps: list  # what sets each call apart, with steps of like cost next to each other
    shuffled = True

    def __init__(self):
        self.buffers = self.make_buffers()
        order = np.random.default_rng(0).permutation(len(self.steps)) if self.shuffled else range(len(self.steps))
        self.inputs = [self.arguments(self.steps[index]) for index in order]

    def make_buffers(self):
        return [data.uniform(max(LENGTHS), -4, 4)]

    def arguments(self, step):
        raise NotImplementedError

    @property
    def kernel(self):
        return compiled(self.formula)

    def repeated_inputs(self):
        """Each run of like steps gives way to as many calls with its most typical one, which keeps the total work."""
        inputs = []
        for run in np.array_split(np.arange(len(self.steps)), RUNS):
            sizes = np.array([self.arguments(self.steps[index])[0].size for index in run])
            typical = self.steps[run[np.abs(sizes - sizes.mean()).argmin()]]
            inputs += [self.arguments(typical) for _ in run]
        return inputs

    def enter_repeated(self):
        inputs = self.repeated_inputs()
        return looping(lambda: self.results(inputs))


def start_of(buffer, *shape):
    return buffer[: math.prod(shape)].reshape(shape)


class NewLength(Changing):
    steps = LENGTHS

    def arguments(self, length):
        return (start_of(self.buffers[0], length),)


class Ragged(NewLength):
    formula = staticmethod(inference.Sigmoid.formula)
    kernel = staticmethod(actkit.sigmoid)


class Centre(NewLength):
    @staticmethod
    def formula(x):
        return x - x.mean()


class NewNumber(Changing):
    steps = NUMBERS

    def arguments(self, number):
        return start_of(self.buffers[0], 1000), number


class Augment(NewNumber):
    @staticmethod
    def formula(x, a):
        return x * a + 1


class Softplus(NewNumber):
    """A built-in that works out values from its number before it meets the array."""

    kernel = staticmethod(actkit.softplus)

    @staticmethod
    def formula(x, beta):
        return np.log1p(np.exp(beta * x)) / beta


class NewMatrix(Changing):
    steps = MATRICES
    vectors: int  # how many lie along the rows

    def make_buffers(self):
        size = max(map(math.prod, MATRICES))
        return [data.uniform(size, -6, 8), *(data.uniform(size, 0.5, 1.5, seed=1 + i) for i in range(self.vectors))]

    def arguments(self, shape):
        x, *vectors = self.buffers
        return start_of(x, *shape), *(start_of(vector, shape[-1]) for vector in vectors)


class Bias(NewMatrix):
    vectors = 1

    @staticmethod
    def formula(x, bias):
        return x + bias


class LayerNorm(NewMatrix):
    vectors = 2
    formula = staticmethod(rows.LayerNorm.formula)

    def results(self, inputs):
        layer_norm = actkit.layer_norm
        return (layer_norm(x, weight=weight, bias=bias) for x, weight, bias in inputs)


class Decode(Changing):
    """The attention scores of one new token, over a context that grows by one."""

    HEADS = 12
    steps = range(1, 2002)
    shuffled = False
    formula = staticmethod(rows.MaskedSoftmax.formula)

    def make_buffers(self):
        longest = max(self.steps)
        mask = np.where(np.arange(longest) % 5 == 4, -np.inf, 0).astype(np.float32)
        return [data.uniform(self.HEADS * longest, -64, 64), mask]

    def arguments(self, length):
        scores, mask = self.buffers
        return start_of(scores, self.HEADS, 1, length), start_of(mask, length)


class Photos(Changing):
    """Thumbnails: on larger images the pixels would hide the call, and plain NumPy would take seconds a pass."""

    SIDES = range(48, 93)
    steps = tuple(itertools.product(SIDES, SIDES))

    @staticmethod
    def formula(x, mean, std):
        # Dividing by a bare 255 would give float64, and another job than actkit's.
        return preprocessing.Image.formula(x.astype(mean.dtype), mean, std)

    def make_buffers(self):
        pixels = data.uniform(max(self.SIDES) ** 2 * 3, 0, 256, np.uint8)
        return [pixels, np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])]

    def arguments(self, sides):
        pixels, mean, std = self.buffers
        return start_of(pixels, *sides, 3), mean, std

    def results(self, inputs):
        normalize = actkit.normalize
        return (normalize(x, mean=mean, std=std, divisor=255) for x, mean, std in inputs)
