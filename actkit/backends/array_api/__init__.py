"""The array API path, which runs a formula with the functions of the arrays' own library.

backend    the backend, with `blocks` to keep the temporaries of NumPy's arrays small
lowering   rewrites a formula's program in the standard's operations, and shapes its results
evaluate   the interpreter of such a program
"""
