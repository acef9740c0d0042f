"""Print what a thread of a row kernel does for one reduction. The types are those of `rows.cuh`."""

from typing import NamedTuple

from actkit.backends.cuda.codegen.printer import C_TYPES, literal, wrapping_type
from actkit.ir import ops
from actkit.ir.node import Node, Op, make
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS, identity_of
from actkit.ir.types import DType

_COMBINE: dict[Op, str] = {ops.add: "Add", ops.multiply: "Multiply", ops.maximum: "Greatest", ops.minimum: "Least"}


class Accumulator(NamedTuple):
    reduction: Node
    name: str  # of the result

    @property
    def partial_type(self) -> str:
        return f"Found<{C_TYPES[self._type]}>" if self.reduction.op in ARG_REDUCTIONS else C_TYPES[self._type]

    def declaration(self, terms: int, is_long: bool) -> str:
        """For steps of up to so many terms. Unless it `is_long`, there is only one."""
        if self._combine == "Add" and self._type.is_float:
            return f"Sum<{self.partial_type}, {terms}, {str(is_long).lower()}> {self.name}_running = {{}};"
        op, (values,) = ARG_REDUCTIONS.get(self.reduction.op, self.reduction.op), self.reduction.args
        start = literal(identity_of(make(op, values.type, values, attr=self.reduction.axes)), self._type)
        start = f"{{{start}, LAST_POSITION}}" if self.reduction.op in ARG_REDUCTIONS else start
        return f"Running<{self.partial_type}, {self._combine}> {self.name}_running = {{{start}}};"

    def take(self, number: str, term: str, position: str) -> str:
        """`number` counts the terms of a step."""
        term = f"{{{term}, {position}}}" if self.reduction.op in ARG_REDUCTIONS else term
        return f"{self.name}_running.take{'_square' * (self.reduction.op is ops.sum_of_squares)}({number}, {term});"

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
        field = ".position" * (self.reduction.op in ARG_REDUCTIONS)
        return f"const {C_TYPES[self.reduction.type]} {self.name} = {self.name}_total{field};"

    @property
    def _combine(self) -> str:
        if self.reduction.op in ARG_REDUCTIONS:
            return f"First<{str(self.reduction.op is ops.argmax).lower()}>"
        return _COMBINE[REDUCTIONS[self.reduction.op].combine]

    @property
    def _type(self) -> DType:
        type = self.reduction.args[0].type
        if type.is_float or self._combine not in ("Add", "Multiply"):
            return type
        return wrapping_type(type)
