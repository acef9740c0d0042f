"""Fit the approximations' coefficients and write actkit/lower/math/coefficients.py: `python ci/fit.py`.

Each fit is a weighted least-squares one on Chebyshev points, reweighted toward the minimax fit by Lawson's rule.
The coefficients are then rounded one at a time, and those that remain are solved for again to make up for it.
"""

from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

PRECISION = {"float32": 24, "float64": 53}
ERF_SPACING = mp.mpf(33) / 256
TARGET = Path(__file__).parent.parent / "actkit" / "lower" / "math" / "coefficients.py"


class Fit(NamedTuple):
    function: Callable
    low: float
    high: float
    terms: int
    weight: Callable  # turns an error in the function into a relative error in the result
    terms_below: int = 0  # those of a rational's denominator, after its constant 1


def exp_rest(r):
    return (mp.expm1(r) - r) / r**2


def log1p_fit(type, high, terms):
    if type == "float32":
        low = 0 if high == 1 else -0.25
        return Fit(lambda f: (mp.log1p(f) - f) / f**2, low, high, terms, lambda f: f**2 / mp.log1p(f))
    return Fit(lambda z: 2 * odd_rest(mp.atanh, z), 0, (high / (2 + high)) ** 2, terms, lambda z: z / 2)


def odd_rest(function, z):
    return (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def odd_fit(function, high, terms):
    return Fit(lambda z: odd_rest(function, z), 0, high**2, terms, lambda z: z / (1 + z * odd_rest(function, z)))


def tanh_ratio(z):
    return mp.tanh(mp.sqrt(z)) / mp.sqrt(z)


def odd_ratio_fit(function, high, weight=lambda x: 1):
    """Of f(x)/x in x². The error that counts is the absolute one of f(x), times `weight`."""
    return Fit(lambda z: function(mp.sqrt(z)) / mp.sqrt(z), 0, high**2, 4, lambda z: mp.sqrt(z + 0.01) * weight(z), 3)


def tail_fit(c, factor, high, terms):
    def ratio(a):
        return factor * mp.erfc(a * mp.sqrt(c)) * mp.exp(a * a * c)

    return Fit(ratio, 0, high, terms, lambda a: 1 / ratio(a), terms)


def fits(type):
    def by_type(single, double):
        return single if type == "float32" else double

    if type == "float32":
        erf = Fit(lambda a: -mp.log(mp.erfc(a)) / a - 1, 0, 4, 9, lambda a: a * mp.erfc(a) / mp.erf(a))
    else:
        erf = Fit(lambda z: z * odd_rest(mp.erf, z), 0, 1, 12, lambda z: 1)
    # For results of 16 bits, whose bound leaves a relative error of 5e-6 in all.
    coarse = {
        "exp_reduced": Fit(lambda r: mp.expm1(r) / r, -0.3467, 0.3467, 4, lambda r: r / mp.exp(r)),
        "expm1_reduced": Fit(exp_rest, -0.3467, 0.3467, 4, lambda r: r**2 / mp.expm1(r)),
        "log1p_reduced": log1p_fit(type, 0.5, 6),
        "log1p_unit_reduced": log1p_fit(type, 1, 6),
        "tanh_reduced": Fit(tanh_ratio, 0, 4.7**2, 3, lambda z: 1 / tanh_ratio(z), 3),
        "ndtr_reduced": tail_fit(0.5, 0.5, 13.5, 4),
    }
    # For precision="fast", whose bound is mostly absolute. Φ's error is multiplied by x in gelu.
    coarse |= {
        "exp_fast": Fit(lambda r: mp.expm1(r) / r, 0, mp.ln2, 5, lambda r: r / mp.exp(r)),
        "tanh_fast": odd_ratio_fit(mp.tanh, 6.2),
        "erf_fast": odd_ratio_fit(mp.erf, 3.15),
        "ndtr_fast": odd_ratio_fit(lambda x: mp.ncdf(x) - 0.5, 4.65, lambda z: mp.sqrt(z + 0.25)),
    }
    # Without tables, pow works in float64. With z = s*s, these are log2(1 + f)/s, and 2 atanh(s) past its second term.
    of_powers = {
        "pow_log2": Fit(lambda z: 2 * (1 + z * odd_rest(mp.atanh, z)) / mp.ln2, 0, 0.04, 5, lambda z: mp.ln2 / 2),
        "pow_exp2": Fit(lambda r: mp.powm1(2, r) / r, -0.5, 0.5, 6, lambda r: r / 2**r),
        "pow_atanh": Fit(lambda z: 2 * (odd_rest(mp.atanh, z) - mp.mpf(1) / 3) / z, 0, 0.04, 8, lambda z: z * z / 2),
    }
    after_tables = {
        "pow_log2": Fit(lambda r: (mp.log1p(r) - r) / r**2 / mp.ln2, -1 / 32, 1 / 32, 4, lambda r: r * mp.ln2),
        "pow_exp2": Fit(lambda r: mp.powm1(2, r) / r, -1 / 63, 1 / 63, 3, lambda r: r),
    }
    return by_type(coarse | after_tables, of_powers) | {
        "exp": Fit(exp_rest, -0.3467, 0.3467, by_type(5, 10), lambda r: r**2 / mp.exp(r)),
        "expm1": Fit(exp_rest, -0.3467, 0.3467, by_type(5, 11), lambda r: r**2 / mp.expm1(r)),
        "log1p": log1p_fit(type, 0.5, by_type(9, 8)),
        "log1p_unit": log1p_fit(type, 1, by_type(9, 10)),
        "inverse_cbrt": Fit(lambda f: 1 / mp.cbrt(1 + f), -0.25, 0.5, by_type(5, 6), lambda f: mp.cbrt(1 + f)),
        "sin": odd_fit(mp.sin, by_type(0.83, 0.786), by_type(4, 6)),
        "cos": Fit(lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, 0, by_type(0.69, 0.618), by_type(4, 7), lambda z: z),
        "atan": odd_fit(mp.atan, 1, by_type(8, 20)),
        "asin": odd_fit(mp.asin, 0.5, by_type(5, 12)),
        "erf": erf,
        "erfc": tail_fit(1, 1, by_type(10.1, 27.3), by_type(5, 10)),
        "ndtr": tail_fit(0.5, 0.5, by_type(14.2, 38.6), by_type(5, 10)),
    }


def rounded(value, bits):
    with mp.workprec(bits):
        return +value


def least_squares(columns, values, weights, bits=None):
    """With `bits`, round the unknowns in order, each time solving again for the rest."""
    scaled = [[entry * weight for entry, weight in zip(column, weights)] for column in columns]
    rows = [[mp.fdot(left, right) for right in [*columns, values]] for left in scaled]
    for last in reversed(range(len(rows))):  # leaves a lower triangle, so that the first unknown comes out first
        for row in rows[:last]:
            ratio = row[last] / rows[last][last]
            row[:] = [entry - ratio * other for entry, other in zip(row, rows[last])]
    solution = []
    for index, row in enumerate(rows):
        value = (row[-1] - mp.fdot(row[:index], solution)) / row[index]
        solution.append(rounded(value, bits) if bits else value)
    return solution


def solve(fit, bits):
    """The numerator's coefficients, the denominator's, and the greatest weighted error."""
    count = 2 * (2 * (fit.terms + fit.terms_below) + 2)
    spread = [(1 - mp.cospi((index + mp.mpf(0.5)) / count)) / 2 for index in range(count)]
    if fit.terms_below:  # a tail changes slowly far out, so it needs fewer points there
        spread = [t / (1 + fit.high / 3 * (1 - t)) for t in spread]
    points = [fit.low + (fit.high - fit.low) * t for t in spread]
    values, scales = [fit.function(x) for x in points], [abs(fit.weight(x)) for x in points]
    above = [[x**power for x in points] for power in range(fit.terms)]
    below = [[-y * x ** (power + 1) for x, y in zip(points, values)] for power in range(fit.terms_below)]
    columns = [column for pair in zip_longest(above, below) for column in pair if column]
    emphasis, denominators, rounds = [1] * count, [1] * count, 10
    for round in range(rounds):
        weights = [e * (scale / q) ** 2 for e, scale, q in zip(emphasis, scales, denominators)]
        solution = least_squares(columns, values, weights, bits if round == rounds - 1 else None)
        top, bottom = (solution[::2], [1, *solution[1::2]]) if below else (solution, [1])
        denominators = [mp.polyval(bottom[::-1], x) for x in points]
        errors = [abs(mp.polyval(top[::-1], x) / q - y) * s for x, y, q, s in zip(points, values, denominators, scales)]
        if round >= 2 or not below:  # a rational's denominator settles first
            emphasis = [e * (error / max(errors) + 0.01) for e, error in zip(emphasis, errors)]
    return top, bottom, max(errors)


def split(value, *widths):
    """Parts of one sign, so that their products with infinity do not add up to NaN."""
    parts = []
    for bits in widths:
        parts.append(mp.fsub(value, mp.fsum(parts), prec=bits, rounding="d"))
    return parts


def erf_pieces(bits):
    """For each of 32 points, the polynomial in the distance from it. erf rounds to 1 all around the last."""
    half = ERF_SPACING / 2
    first, _, _ = solve(Fit(lambda d: mp.erf(d) / d, 0, half, 4, lambda d: d / mp.erf(d)), bits)
    yield [0, *first]
    for point in (ERF_SPACING * number for number in range(1, 32)):
        fit = Fit(
            lambda d, point=point: mp.erf(point + d), -half, half, 5, lambda d, point=point: 1 / mp.erf(point + d)
        )
        yield solve(fit, None)[0]


def short_inverse(low, high):
    """Near the inverse of a float32 m in this range, and so short that m times it, less 1, is exact."""
    for digits in (7, 6):
        inverse = mp.nint(2**digits * 2 / (low + high)) / 2**digits
        if max(1 - low * inverse, high * inverse - 1) <= mp.ldexp(1, 1 - digits):
            return inverse
    raise ValueError("the range is too wide")


def power_tables(bits):
    inverses = [short_inverse(1 + mp.mpf(2 * point - 1) / 64, 1 + mp.mpf(2 * point + 1) / 64) for point in range(32)]
    logs, powers = [-mp.log(value, 2) for value in inverses], [2 ** (mp.mpf(point) / 32) for point in range(32)]
    high_logs = [mp.nint(value * 2**16) / 2**16 for value in logs]  # any exponent can be added to these exactly
    yield "pow_inverses", inverses, "of 1 + i/32, with few digits"
    yield "pow_logs", high_logs, "-log2 of those"
    yield "pow_logs_low", [rounded(a - b, bits) for a, b in zip(logs, high_logs)], "the rest of that"
    yield "pow_powers", [rounded(value, bits) for value in powers], "2**(i/32)"
    yield "pow_powers_low", [rounded(value - rounded(value, bits), bits) for value in powers], "the rest of that"


def tables(type):
    bits = PRECISION[type]
    exact = bits - (9 if type == "float32" else 12)  # leaves room for any exponent as a factor
    yield "ln2", split(mp.log(2), exact, bits), "as a sum"
    if type == "float64":
        yield "ln2_long", split(mp.log(2), exact, exact, bits), "as a sum"
    yield "log10_2", split(mp.log10(2), exact, bits), "as a sum"
    yield "half_pi", split(mp.pi / 2, *((24, 24, 24) if type == "float32" else (33, 33, 33, 53))), "as a sum"
    if type == "float32":
        yield "erf_spacing", [ERF_SPACING], "of the points that the next tables are for"
        for power, table in enumerate(zip(*erf_pieces(bits))):
            yield f"erf_power_{power}", [rounded(value, bits) for value in table], "one coefficient for each point"
        yield from power_tables(bits)
        yield "log2_e", split(1 / mp.ln2, bits, bits), "as a sum"
    for name, fit in fits(type).items():
        top, bottom, error = solve(fit, bits)
        note = f"relative error {float(error):.1e}"
        if fit.terms_below:
            yield f"{name}_above", top, note
            yield f"{name}_below", bottom, "its denominator"
        else:
            yield name, top, note


def source():
    lines = ['"""Written by ci/fit.py, which defines each fit. Constant terms come first."""', "", "# fmt: off"]
    lines.append("COEFFICIENTS: dict[tuple[str, str], tuple[float, ...]] = {")
    with mp.workprec(400):
        for type in PRECISION:
            for name, values, note in tables(type):
                numbers = [f"{float(value):.9g}," if type == "float32" else f"{float(value)!r}," for value in values]
                width = 6 if type == "float32" else 4
                lines.append(f'    ("{name}", "{type}"): (  # {note}')
                lines += ["        " + " ".join(numbers[at : at + width]) for at in range(0, len(numbers), width)]
                lines.append("    ),")
    return "\n".join([*lines, "}", ""])


if __name__ == "__main__":
    TARGET.write_text(source())
