"""Reverse-mode differentiation of the IR. A gradient is one more formula, so the backends run it like any other.

Each operation's derivative is in its definition, in ir/ops.py. They are applied before anything is decomposed.

cotangent   the gradient with respect to one node, and the conditions under which it counts
reverse     the one pass that applies the derivatives
vjp         gives that pass a formula that is being traced, for `actkit.vjp`
adjoint     gives it a formula that has run, for torch's autograd and for JAX
"""
