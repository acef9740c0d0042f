"""Rows that are ordinary, and rows that are hard for sums, squares and exponentials."""

import ml_dtypes
import numpy as np


@np.errstate(all="ignore")
def finite_rows(dtype, count, length, seed=0):
    """For each kind of row, an array of `count` of them."""
    rng, info, shape = np.random.default_rng(seed), ml_dtypes.finfo(dtype), (count, length)
    lowest, highest, largest = info.minexp - info.nmant, info.maxexp - 1, float(info.max)
    normal, uniform = rng.normal(size=shape), rng.uniform(-1, 1, shape)
    unit = (normal - normal.mean(-1, keepdims=True)) / (normal.std(-1, keepdims=True) if length > 1 else 1)
    one_place = np.arange(length) == rng.integers(length, size=(count, 1))
    base = rng.uniform(1, 1.9, (count, 1)).astype(dtype).astype(np.float64)
    # The worst for a sum: after a 1, terms of about half its last digit, which all round the same way.
    is_first, is_last = np.arange(length) == 0, np.arange(length) == length - 1
    absorbed = float(info.eps) * rng.uniform(0.47, 0.53, (count, 1))

    def each_row(low, high):
        return rng.permutation(np.linspace(low, high, count))[:, None] + rng.uniform(0, (high - low) / 1e3, (count, 1))

    # In float32 the way of summing changes where the greatest value or the root mean square is 2 to one of these.
    switches = rng.choice([-96, -45, -32, 32, 50, 64, 96], (count, 1)) * (info.maxexp / 128)
    rows = {
        "normal": normal,
        "logits": normal * 8,
        "positive": abs(normal),
        "any scale": uniform * 2 ** each_row(lowest, highest),
        "any scale, with a mean": (1 + uniform / 4) * 2 ** each_row(lowest, highest),
        "all scales at once": uniform * 2 ** rng.uniform(lowest, highest, shape),
        "many scales": uniform * 2 ** rng.uniform(-20, 20, shape),
        "largest": uniform * largest,
        "largest, of one sign": (uniform / 4 - 0.75) * largest,
        "subnormal": np.round(uniform * 2 ** each_row(0, info.nmant)) * 2.0**lowest,
        "scale near a switch": unit * 2 ** (switches + each_row(-4, 1)),
        "mean near the switch": (unit + each_row(0.5, 0.65)) * 2 ** each_row(0, 1),  # at a mean of sqrt(1/3) spreads
        "large mean": normal + 2 ** each_row(1, info.nmant),
        "one step from constant": (base + one_place * float(info.eps)) * 2 ** np.floor(each_row(info.minexp, highest)),
        "outlier": np.where(one_place, 2 ** each_row(2, 15), normal),
        "clear winner": np.where(one_place, each_row(5, 80), normal),
        "absorbed terms": np.where(is_first, 1, absorbed),
        "absorbed squares": np.where(is_first, 1, np.sqrt(absorbed) * np.sign(normal)),
        "absorbed squares, with no mean": np.where(is_first | is_last, 1, np.sqrt(absorbed))
        * (-1) ** np.arange(length),
        "absorbed exponentials": np.where(is_first, 0, np.log(absorbed)),
        "absorbed by the second": np.where(is_last, 0, np.log(np.where(is_first, 1.01, absorbed) / 8)),
        "ties": np.round(normal) * each_row(0.1, 3),
        "two values": np.where(normal > 0, each_row(0.1, 1), each_row(-1, -0.1)),
        "constant": np.ones(shape) * uniform[:, :1] * 2 ** each_row(lowest, highest),
        "zeros": normal * 0,
    }
    return {kind: values.clip(-largest, largest).astype(dtype) for kind, values in rows.items()}


def special_rows(dtype, count, length, seed=0):
    """The same for rows that hold infinities and NaN."""
    rng = np.random.default_rng(seed)
    normal, places = rng.normal(size=(count, length)), rng.permuted(np.tile(np.arange(length), (count, 1)), axis=1)
    rows = {
        "masked": np.where(places % 2, -np.inf, normal),
        "masked but for one": np.where(places, -np.inf, normal),
        "wholly masked": np.full_like(normal, -np.inf),
        "one infinity": np.where(places, normal, np.inf),
        "both infinities": np.select([places == 0, places == 1], [np.inf, -np.inf], normal),
        "one NaN": np.where(places, normal, np.nan),
        "NaN and infinity": np.select([places == 0, places == 1], [np.nan, np.inf], normal),
        "NaN among masked": np.where(places, -np.inf, np.nan),
        "all NaN": np.full_like(normal, np.nan),
    }
    return {kind: values.astype(dtype) for kind, values in rows.items()}
