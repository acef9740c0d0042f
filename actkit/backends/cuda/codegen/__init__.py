"""Print a lowered program as a kernel in CUDA C."""
