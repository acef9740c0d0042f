"""Resize images with Pillow's very bytes, and turn a list of them into a model's input.

Resizing is a weighted sum along each axis in turn. It stays out of the graph, and has loops of its own.

resizing    `resize`
batching    `batch`
checks      their arguments
pillow      reads PIL images in place
routes      chooses a backend
weights     the one definition of the filters, and NumPy's tables of them
cpu         cuts images into tiles
tables      the same tables, from compiled code
tiles       prints the tile function
loops       prints its inner loops
expressions the writer of LLVM IR that those three use
cuda        CuPy's kernel
portable    the array API path
"""

from actkit.image.batching import batch
from actkit.image.resizing import resize

__all__ = ["batch", "resize"]

batch.__module__ = resize.__module__ = __name__  # so that pickles hold the public names
