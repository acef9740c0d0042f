"""It imports two parts of each namespace by name. It also names every array library, which would all be bundled."""

_NAMESPACES = ("cupy", "dask.array", "numpy", "torch")

hiddenimports = [f"array_api_compat.{namespace}.{part}" for namespace in _NAMESPACES for part in ("fft", "linalg")]
excludedimports = ["cupy", "dask", "jax", "ndonnx", "sparse", "torch"]
