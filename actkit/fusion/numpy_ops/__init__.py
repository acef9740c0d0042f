"""How each of NumPy's functions is recorded. CuPy's functions of the same names share the handlers."""
