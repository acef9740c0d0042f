"""Print what a thread of a row kernel does for one reduction. The types are those of `rows.cuh`."""

from typing import NamedTuple

from actkit.backends.array_api.evaluate import identity_of
from actkit.backends.cuda.codegen.printer import C_TYPES, literal, wrapping_type
from actkit.ir import types
from actkit.ir.node import Node, make
from actkit.ir.operations import POSITIONS, REDUCTIONS

_COMBINE = {"add": "Add", "multiply": "Multiply", "maximum": "Greatest", "minimum": "Least"}


class Accumulator(NamedTuple):
    reduction: Node
    name: str  # of the result

    @property
    def partial_type(self) -> str:
        return f"Found<{C_TYPES[self._type]}>" if self.reduction.op in POSITIONS else C_TYPES[self._type]

    def declaration(self, terms: int, is_long: bool) -> str:
        """For steps of up to so many terms. Unless it `is_long`, there is only one."""
        if self._combine == "Add" and self._type in types.FLOATS:
            return f"Sum<{self.partial_type}, {terms}, {str(is_long).lower()}> {self.name}_running = {{}};"
        op, (values,) = self.reduction.op.removeprefix("arg"), self.reduction.args
        start = literal(identity_of(make(op, values.type, values, attr=self.reduction.attr)), self._type)
        start = f"{{{start}, LAST_POSITION}}" if self.reduction.op in POSITIONS else start
        return f"Running<{self.partial_type}, {self._combine}> {self.name}_running = {{{start}}};"

    def take(self, number: str, term: str, position: str) -> str:
        """`number` counts the terms of a step."""
        term = f"{{{term}, {position}}}" if self.reduction.op in POSITIONS else term
        return f"{self.name}_running.take{'_square' * (self.reduction.op == 'sum_of_squares')}({number}, {term});"

    def end_step(self) -> str:
        return f"{self.name}_running.end_step();"

    def take_partial(self, partial: str) -> str:
        return f"{self.name}_running.take(0, {partial}); {self.end_step()}"

    def total(self, columns: int, team: int) -> str:
        """Defines the whole team's partial result."""
        return (
            f"const auto {self.name}_total = of_team<{columns}, {team}, {self._combine}>({self.name}_running.value());"
        )

    def result(self) -> str:
        field = ".position" * (self.reduction.op in POSITIONS)
        return f"const {C_TYPES[self.reduction.type]} {self.name} = {self.name}_total{field};"

    @property
    def _combine(self) -> str:
        if self.reduction.op in POSITIONS:
            return f"First<{str(self.reduction.op == 'argmax').lower()}>"
        return _COMBINE[REDUCTIONS[self.reduction.op].step]

    @property
    def _type(self) -> str:
        type = self.reduction.args[0].type
        if type in types.FLOATS or self._combine not in ("Add", "Multiply"):
            return type
        return wrapping_type(type)
