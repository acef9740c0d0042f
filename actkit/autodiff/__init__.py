"""Reverse-mode differentiation of the IR. A gradient is one more formula, so the backends run it like any other.

Each operation's derivative is in its definition, in ir/ops.py. reverse.py is the one pass that applies them, before
anything is decomposed. Two front ends give it its leaves: vjp.py those of a formula that is being traced, for
`actkit.vjp`; and adjoint.py those of a formula that has run, for torch's autograd and for JAX.
"""
