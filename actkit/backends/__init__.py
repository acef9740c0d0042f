"""The backends, which run a checked call on one library's arrays.

task              a checked call
protocol          what one of actkit's own backends must offer
plug_ins          the same for a plug-in
registry          chooses the backend for a call, and runs it
masked, overflow  work around any backend: NumPy's masks, and the check of integer results
float_mode        the floating-point mode in which to trace and compile
cpu, cuda         compiled code, for NumPy's and CuPy's arrays
dask              the same formula on each block
array_api         the library's own functions, for any library
"""
