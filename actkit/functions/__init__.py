"""The built-in formulas, by family. Each is written once, in the array API, and traced for every backend."""
