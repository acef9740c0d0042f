"""What the compiled backends share, between a program and its loops.

layout, memory     where an array's elements lie, and whether two arrays overlap
stages             cuts a program at the reductions that a backend cannot fuse
columns            puts column totals after the full-size results, as a backward pass has both
row_passes         the order in which one loop computes a row's reductions
launch_trace       all that one call did, for later calls to replay
symbolic           integers that record their arithmetic and comparisons in such a trace
recorder, arrays   records a whole call as such a trace; and what that needs from each array library
launches           the cache of the recorded launches
"""
