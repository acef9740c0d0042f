"""Random images, and what Pillow makes of them."""

import numpy as np
import pytest

METHODS = ["nearest", "box", "bilinear", "bicubic", "lanczos"]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def pixels(rng, shape, dtype="uint8"):
    """Noise, with many of the extremes, at which a curve that overshoots must be clipped."""
    if np.dtype(dtype).kind not in "iu":
        return rng.uniform(-4, 4, shape).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    margin = (high - low) // 4
    return rng.integers(low - margin, high + margin, shape).clip(low, high).astype(dtype)


def size(rng, longest=300):
    """As often tiny as large."""
    return tuple(int(longest ** rng.random()) for _ in range(2))


def by_pillow(image, new, method="bilinear"):
    """Each channel by itself. An older Pillow is given the passes in the order that version 13 takes."""
    pillow = pytest.importorskip("PIL.Image")
    if image.ndim == 3:
        return np.stack([by_pillow(image[..., channel], new, method) for channel in range(image.shape[2])], axis=2)
    result, curve = pillow.fromarray(np.ascontiguousarray(image)), pillow.Resampling[method.upper()]
    (height, width), is_old = image.shape, int(pillow.__version__.partition(".")[0]) < 13
    if is_old:
        is_down_first = height - new[0] > max(2 * (width - new[1]), 0)
        result = result.resize((width, new[0]) if is_down_first else (new[1], height), curve)
    return np.asarray(result.resize(new[::-1], curve))


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).max()
