"""Seeded sets of inputs for accuracy checks."""

import ml_dtypes
import numpy as np


def from_bits(bits, dtype):
    return np.asarray(bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def every_half(dtype):
    return from_bits(np.arange(2**16), dtype)


def every_nth_float32(stride):
    return from_bits(np.arange(0, 2**32, stride), np.float32)


def extremes(dtype):
    """Zeros, infinities, NaN and the ends of the normal and subnormal ranges."""
    info = ml_dtypes.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, info.smallest_normal, 1, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def whole_range(dtype, count, seed=0):
    """Random bit patterns, so that every exponent is as likely as any other."""
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype).copy()


def logarithmic(dtype, count, low=-30, high=11, seed=0):
    """Numbers of both signs with sizes from 2**low to 2**high."""
    rng = np.random.default_rng(seed)
    return (rng.choice([-1, 1], count) * 2 ** rng.uniform(low, high, count)).astype(dtype)


def uniform(dtype, count, domain, seed=0):
    return np.random.default_rng(seed).uniform(*domain, count).astype(dtype)


def around(dtype, points, neighbours=6, farther=32):
    """Each point, the nearest numbers on both sides, and others at every relative distance up to 1/16."""
    points = np.array(points, dtype)[:, None]
    bits = points.view(f"i{points.itemsize}")
    nearest = from_bits(bits + np.arange(-neighbours, neighbours + 1), dtype)
    distances = logarithmic(np.float64, farther, -np.finfo(dtype).nmant + 3, -4)
    spread = points + np.where(points == 0, 1, points) * distances
    return np.concatenate([nearest.ravel(), spread.astype(dtype).ravel()])


def pairs(values):
    """Every ordered pair of `values`, as two rows."""
    return np.stack([np.repeat(values, len(values)), np.tile(values, len(values))])
