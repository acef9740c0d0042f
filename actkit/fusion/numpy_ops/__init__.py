"""How each of NumPy's functions is recorded."""
