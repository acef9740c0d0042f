"""Loops in which each call has a shape or a number that none of the last 2,000 had.

Every array is a view of the start of one buffer, so it is in cache, as one that was just computed would be. That also
gives the yardstick `repeated` the same footprint: the same buffers, through as many array objects.
"""

import itertools
import math
from functools import partial

import numpy as np

import actkit
from benchmarks import data
from benchmarks.overheads import Calls, calling, layer_norms, normalized_images
from benchmarks.workloads import inference, preprocessing, rows

RUNS = 32  # of equal calls in `repeated`: enough to sample the shapes, while under 2% of the calls start a run
LENGTHS = range(100, 2101)
NUMBERS = np.linspace(0.5, 2, 2001).tolist()
# There are 2,000 such shapes only if the size may stray this far from 1,000. Like widths are neighbours.
MATRICES = [
    (height, width) for width in range(8, 626) for height in range(max(2, math.ceil(750 / width)), 1250 // width + 1)
]


def changing(formula, ours, arguments, steps, shuffled=True):
    """`arguments(step)` gives one call's, and steps of like cost are next to each other. `ours` may be None.

    In `repeated`, each run of like steps gives way to as many calls with its most typical one, which keeps the work.
    """
    ours, repeated = ours or calling(actkit.kernel(formula)), []
    for run in np.array_split(np.arange(len(steps)), RUNS):
        sizes = np.array([arguments(steps[index])[0].size for index in run])
        typical = steps[run[np.abs(sizes - sizes.mean()).argmin()]]
        repeated += [arguments(typical) for _ in run]
    order = np.random.default_rng(0).permutation(len(steps)) if shuffled else range(len(steps))
    return Calls(formula, ours, [arguments(steps[index]) for index in order], repeated=(ours, repeated))


def start_of(buffer, *shape):
    return buffer[: math.prod(shape)].reshape(shape)


def new_length(formula, ours=None):
    x = data.uniform(max(LENGTHS), -4, 4)
    return changing(formula, ours, lambda length: (start_of(x, length),), LENGTHS)


def new_number(formula, ours=None):
    x = data.uniform(1000, -4, 4)
    return changing(formula, ours, lambda number: (start_of(x, 1000), number), NUMBERS)


def new_matrix(formula, vectors, ours=None):
    """So many vectors lie along the rows."""
    size = max(map(math.prod, MATRICES))
    x, others = data.uniform(size, -6, 8), [data.uniform(size, 0.5, 1.5, seed=1 + i) for i in range(vectors)]
    return changing(formula, ours, lambda at: (start_of(x, *at), *(start_of(v, at[1]) for v in others)), MATRICES)


def decode(heads=12, longest=2001):
    """The attention scores of one new token, over a context that grows by one."""
    scores = data.uniform(heads * longest, -64, 64)
    mask = np.where(np.arange(longest) % 5 == 4, -np.inf, 0).astype(np.float32)

    def arguments(length):
        return start_of(scores, heads, 1, length), start_of(mask, length)

    return changing(rows.MaskedSoftmax.formula, None, arguments, range(1, longest + 1), shuffled=False)


def photos(sides=range(48, 93)):
    """Thumbnails: on larger images the pixels would hide the call, and plain NumPy would take seconds a pass."""

    def formula(x, mean, std):
        # Dividing by a bare 255 would give float64, and another job than actkit's.
        return preprocessing.Image.formula(x.astype(mean.dtype), mean, std)

    pixels, shapes = data.uniform(max(sides) ** 2 * 3, 0, 256, np.uint8), [*itertools.product(sides, sides, [3])]
    mean, std = np.float32(data.IMAGENET_MEAN), np.float32(data.IMAGENET_STD)
    return changing(formula, normalized_images, lambda shape: (start_of(pixels, *shape), mean, std), shapes)


def softplus(x, beta):
    """The built-in works out values from its number before it meets the array."""
    return np.log1p(np.exp(beta * x)) / beta


CHANGING = {
    "ragged": partial(new_length, inference.Sigmoid.formula, calling(actkit.sigmoid)),
    "augment": partial(new_number, lambda x, a: x * a + 1),
    "decode": decode,
    "photos": photos,
    "new_shape/bias": partial(new_matrix, lambda x, bias: x + bias, 1),
    "new_shape/layer_norm": partial(new_matrix, rows.LayerNorm.formula, 2, layer_norms),
    "new_number/softplus": partial(new_number, softplus, calling(actkit.softplus)),
    "new_length/centre": partial(new_length, lambda x: x - x.mean()),
}
