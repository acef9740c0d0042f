"""A call of a kernel: bind its arguments, settle the types, check everything, and hand it to a backend."""
