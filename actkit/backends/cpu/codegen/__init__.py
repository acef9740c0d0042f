"""Print a lowered program as a loop in LLVM IR, with explicit vectors. No optimiser runs on the text.

machine      what differs between processors
builder      the text of LLVM IR
outlining    cuts a long function into short ones
vector       a graph's ops as vector instructions, with `avx512` for that extension's own
access       loads and stores for any strides, with `transpose` for arrays that are contiguous down the rows
unrolling    how many elements one iteration of a loop takes
tile         the function that computes one tile, and the element-wise loop
passes       the passes of a program with reductions, each of which has an `accumulator`
rows         the loops that those passes run in
scalars      the ops on numbers alone
"""
