"""JAX's arrays and transformations.

backend    chooses how a call runs, and differentiates it; the registry imports it for the first of JAX's arrays
lowering   a formula in JAX's own functions
"""
