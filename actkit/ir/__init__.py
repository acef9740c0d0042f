"""The intermediate representation (IR): a graph of typed nodes, each an operation applied to earlier nodes.

types      the element types
node       nodes, and what the definition of an operation must state
ops        the definition of every operation
ranges     the rules that bound a node's value
rewrite    the driver of every pass, and pattern matching
verify     checks a graph against the definitions
program    a graph with numbered inputs, which is what a backend compiles
formula    a traced kernel: its programs, and the shapes of its results
"""

from actkit.ir import ops  # A node's operators look their operations up by name, so those must be defined first.

__all__ = ["ops"]
