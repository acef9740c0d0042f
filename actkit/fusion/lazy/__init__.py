"""Deferred arrays, and running the ops that are recorded on them. This layer knows none of NumPy's functions."""
