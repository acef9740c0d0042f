"""Print what a thread of a row kernel does for one reduction. The types are those of rows.cuh."""

from actkit.backends.cuda.codegen.printer import C_TYPES, literal, wrapping_type
from actkit.ir import ops
from actkit.ir.node import Node, Op
from actkit.schedule.row_passes import identity_of_terms

_COMBINE: dict[Op, str] = {ops.add: "Add", ops.multiply: "Multiply", ops.maximum: "Greatest", ops.minimum: "Least"}
_COMBINE |= {ops.argmax: "First<true>", ops.argmin: "First<false>"}


class ThreadAccumulator:
    """`name` is that of the result."""

    def __init__(self, reduction: Node, name: str) -> None:
        self.reduction, self.name, self._is_arg = reduction, name, reduction.op in ops.ARG_REDUCTIONS
        self._combine = reduction.op if self._is_arg else ops.REDUCTIONS[reduction.op].combine
        type = reduction.args[0].type
        self._type = type if type.is_float or self._combine not in (ops.add, ops.multiply) else wrapping_type(type)
        self.partial_type = f"Found<{C_TYPES[self._type]}>" if self._is_arg else C_TYPES[self._type]

    def declaration(self, terms: int, is_long: bool) -> str:
        """For iterations of up to so many terms. Unless it `is_long`, there is only one."""
        if self._combine is ops.add and self._type.is_float:
            return f"Sum<{self.partial_type}, {terms}, {str(is_long).lower()}> {self.name}_running = {{}};"
        start = self._term(literal(identity_of_terms(self.reduction), self._type), "LAST_POSITION")
        return f"Running<{self.partial_type}, {_COMBINE[self._combine]}> {self.name}_running = {{{start}}};"

    def take(self, number: str, value: str, position: str) -> str:
        """`number` counts the terms of an iteration."""
        method = "take_square" if self.reduction.op is ops.sum_of_squares else "take"
        return f"{self.name}_running.{method}({number}, {self._term(value, position)});"

    def end_iteration(self) -> str:
        return f"{self.name}_running.end_iteration();"

    def take_partial(self, partial: str) -> str:
        return f"{self.name}_running.take(0, {partial}); {self.end_iteration()}"

    def total(self, columns: int, threads: int) -> str:
        """Defines the whole thread group's partial result."""
        function = f"of_group<{columns}, {threads}, {_COMBINE[self._combine]}>"
        return f"const auto {self.name}_total = {function}({self.name}_running.value());"

    def result(self) -> str:
        field = ".position" if self._is_arg else ""
        return f"const {C_TYPES[self.reduction.type]} {self.name} = {self.name}_total{field};"

    def _term(self, value: str, position: str) -> str:
        return f"{{{value}, {position}}}" if self._is_arg else value
