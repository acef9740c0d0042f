"""The built-in formulas, by family. Each is written once, in the array API, and traced for every backend.

define                          the decorator that makes a kernel of a formula
arithmetic, curves              exact operations; exponentials, logarithms and the functions that saturate
piecewise, smooth               activations made of straight pieces; smooth rectifiers and gated units
preprocessing, blocks           cleaning, scaling and quantising; calls with `block_size=`
rows, statistics                softmax and the norms; their means and variances
"""
