"""A call of a kernel: unwrap its arguments, check them, trace the formula, launch it and wrap the result.

kernel, backward         the kernel object, and the backward kernels that `vjp` makes
dispatcher               the path of a call; start here
arguments, options       bind and classify the formula's arguments, and the five call keywords
adapters                 the protocol by which containers are unwrapped and wrapped
prepare                  checks a call and gives a backend's task, with promotion, conversion and outputs
variants, inline         find or make the trace; or inline the call in the formula that is being traced
cache                    what a kernel keeps between calls
keys, entries, native    the dispatch cache: its keys, its entries, and the look-up as compiled code
"""
