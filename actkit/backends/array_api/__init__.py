"""The backend for any library: a program, run with that library's own functions."""
