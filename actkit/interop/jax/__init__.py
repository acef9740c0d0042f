"""JAX's arrays and transformations. The registry imports `backend` when it first meets one of JAX's arrays."""
