"""Formulas as graphs: the nodes, the table of operations, and the tracer that records them."""
