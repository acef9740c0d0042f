"""Passes that rewrite a program into the operations that a backend implements."""
