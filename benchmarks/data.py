"""Seeded inputs, made quickly at any size."""

import math

import ml_dtypes  # noqa: F401 - it teaches NumPy the name bfloat16
import numpy as np

PERIOD = 262_139  # a prime, so that repeats line up with no row, vector or thread's share
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def empty(shape, dtype):
    """Aligned to a cache line, as torch and JAX align their own arrays."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def tiled(block, shape):
    array = empty(shape, block.dtype)
    flat = array.reshape(-1)
    for start in range(0, flat.size, block.size):
        flat[start : start + block.size] = block[: flat.size - start]
    return array


def uniform(shape, low, high, dtype=np.float32, seed=0):
    block = np.random.default_rng(seed).uniform(low, high, min(int(np.prod(shape)), PERIOD))
    return tiled(block.astype(dtype), shape)


def scatter(array, value, share):
    """Puts `value` in about that share of the places, at random."""
    chosen = np.random.default_rng(1).random(min(array.size, PERIOD)) < share
    np.putmask(array, tiled(chosen, array.shape), value)
    return array


def probes(shape, count=1 << 15):
    """Where results are checked: everywhere in a small array, else at both ends and at random places."""
    size = math.prod(shape)
    if size <= 2 * count:
        return ...
    ends = np.arange(-256, 256) % size
    return np.unravel_index(np.concatenate([ends, np.random.default_rng(2).integers(size, size=count)]), shape)
