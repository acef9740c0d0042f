"""Record how a call allocates its results and starts its kernels, and replay that.

launch_trace      replays a call as one generated Python function
arrays, uploads   how a trace reads and makes CuPy's arrays, and brings parameters from the host
kernels           compiles a stage's kernel, and records its start
"""
