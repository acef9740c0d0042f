"""A writer of LLVM IR with Python's operators on its values, and the few NumPy functions that `weights` uses."""

from collections.abc import Callable
from typing import Any

from actkit.backends.cpu.codegen.builder import I64, Type, Value, Writer


def constant(type: Type, number: Any) -> Value:
    """A Python number in every lane. A value stays as it is."""
    if isinstance(number, Value):
        return number
    text = str(int(number)) if type.element.startswith("i") else f"{number:.17e}"
    return Value(type, f"splat ({type.element} {text})" if type.lanes else text)


def _operator(for_integers: str, for_floats: str = "", is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: "Number", other: Any) -> Value:
        op = for_integers if self.type.element.startswith("i") else for_floats
        operands = (self, constant(self.type, other))[:: -1 if is_reflected else 1]
        return (self.writer.compare if "cmp" in op else self.writer.binary)(op, *operands)

    return apply


class Number(Value):
    """Integers are signed, and `//` rounds towards zero. `==` compares the names, as it does for any `Value`."""

    writer: "ExpressionWriter"

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", is_reflected=True)
    __truediv__, __floordiv__ = _operator("", "fdiv"), _operator("sdiv")
    __and__, __or__, __lshift__, __rshift__ = map(_operator, ("and", "or", "shl", "ashr"))
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")

    def __abs__(self) -> Any:
        if self.type.element.startswith("i"):
            return self.writer.maximum(self, 0 - self)
        return self.writer.call(self.type, f"llvm.fabs.{self.type.suffix}", self)


class ExpressionWriter(Writer):
    # These give a `Number` too, since `let` makes every value, but `Writer` declares that they give a `Value`.
    range: Any
    load: Any
    load_word: Any
    cast: Any
    variable: Any
    variables: Any

    def number(self, type: Type, name: str) -> Any:
        value = Number(type, name)
        value.writer = self
        return value

    def let(self, type: Type, instruction: str) -> Any:
        return self.number(*super().let(type, instruction))

    def equal(self, a: Any, b: Any) -> Any:
        return self.compare("icmp eq", a, constant(a.type, b))

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        """Two Python numbers give an i64 for one condition, and doubles for a vector of them."""
        lanes = condition.type.lanes
        type = getattr(a, "type", None) or getattr(b, "type", Type("double", lanes) if lanes else I64)
        return self.select(condition, constant(type, a), constant(type, b))

    def minimum(self, a: Any, b: Any) -> Any:
        return self.where(a < b, a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return self.where(a > b, a, b)

    def clip(self, x: Any, low: Any, high: Any) -> Any:
        return self.minimum(self.maximum(x, low), high)

    def trunc(self, x: Any) -> Any:
        """For floats in the range of int32."""
        return self.cast("sitofp", self.cast("fptosi", x, x.type._replace(element="i32")), x.type)

    def sin(self, x: Any) -> Any:
        """The C library's, which Pillow calls too."""
        return self.call(x.type, f"llvm.sin.{x.type.suffix}", x)
