"""An adapter for each library of containers. call/adapters.py defines what they are.

subclasses, sparse, xarray   NumPy's subclasses, masked arrays among them; SciPy's sparse arrays; DataArrays
tables                       runs a kernel on the columns of any table
pandas, polars, arrow        those libraries' tables; the last two share `columnar`
array_likes                  images, buffers and datasets, which are only read
"""
