"""The CuPy backend: one launch for a formula whose reductions, if it has any, are all over the same axes.

It runs on the arrays' device and the current stream, and never waits for either.

backend          the backend
recorder         cuts a program into kernels
plan, row_plan   choose an element-wise loop, or one with reductions
codegen/         prints the loop as CUDA C
runtime/         compiles it with CuPy, and starts it
exchange         takes other libraries' CUDA arrays through DLPack
"""
