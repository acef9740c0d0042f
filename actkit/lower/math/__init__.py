"""Decompositions of operations into `ops.PRIMITIVES`. The CPU and the GPU share them, so both do the same arithmetic.

Each decomposition opens with its types, its range and its error. There, "floats" are float32 and float64, since 16-bit
data is computed in float32, and "any x" includes subnormals, infinities and NaN. A bound in ULP is the one that the
tests enforce on a CPU with FMA; without FMA they allow 1 ULP more. docs/accuracy.md has the measured worst cases. A
reduced-precision form is a cheaper one for built-ins on 16-bit data, whose results are held to 0.51 ULP of their type.

On AVX-512, `erf` and `pow` in float32 look up tables of 32 entries that stay in registers, which leaves them short
polynomials. They keep the same bounds, but their bits differ from those of other processors and of the GPU.

ci/fit.py makes the coefficients, and a test compares them with it.
"""
