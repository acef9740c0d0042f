"""The table of built-in functions, with their true values, bounds and the peers' spellings.

The tests, the accuracy sweep and the benchmark all read it. It is not a part of the installed package.
"""
