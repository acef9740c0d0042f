"""Print a lowered program as a kernel in CUDA C, on top of the helpers in common.cuh and rows.cuh.

printer        a graph's ops as statements
operands       loads and stores
grid           what a planner gives: a loop, and the integers that it is launched with
loop, tiles    the element-wise loops
rows           the loop with reductions, each of which has one of the `accumulators`
"""
