"""Intercept what a function does, by compiling its source again with hooks.

Overloading operators would not do, since an array cannot override `np.asarray`, `type` or C code. With hooks, a
deferred array can be only in a local variable, so other code never sees one.
"""
