"""Passes that rewrite a program into the operations that a backend implements.

partition            makes a traced graph into a formula's programs, with `products` to keep a product in range
relax                what `precision="fast"` changes: it marks functions, folds factors and fuses products
pipeline             the passes for a loop and for the array API path, in order; `target` describes the backend
math/                the decompositions
division             division by a loop-invariant value, as multiply-adds
exponential_branch   a branch that keeps subnormal numbers out of the multipliers
narrowing, unsigned  integers in narrower lanes; and as signed ones, for torch
simplify             portable forms, constant folding, and arg-reductions as plain ones
fast_paths           a norm's fast path as one branch for the whole array, for torch and JAX
"""
