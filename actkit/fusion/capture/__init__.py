"""Intercept what a function does, by compiling its source again with hooks."""
