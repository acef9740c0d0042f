"""Record how a call allocates its results and starts its kernels, and replay that."""
