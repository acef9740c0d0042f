"""Record how a call allocates its results and starts its kernels. The host replays that as it does a call on the CPU.

arrays, uploads   how a trace reads and makes CuPy's arrays, and brings parameters from the host
kernels           compiles a stage's kernel, and records its start
"""
