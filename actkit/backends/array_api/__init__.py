"""The array API path, which runs a formula with the functions of the arrays' own library."""
