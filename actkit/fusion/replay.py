"""Replay a call that is one pass, without running the function.

Recording takes thousands of bytecodes, and each pass pushes them out of the cache. But a function that only assigns
expressions of operators and known functions has no effect beside its result. So one call of it is interpreted here
instead, through the usual handlers, and whatever that call relies on becomes a guard. For `x * np.exp(x / t)`:

    def replay(x, t):
        guard type(x) is ndarray and array_meta(x) is meta;  n2, n1 = x.shape
        guard globals["np"].exp is exp;  guard type(t) is float
        guard n2 * n1 is of the same size class
        launch((x, float32(t)), (y := empty((n2, n1)),))
        return y

No length is fixed. Recording compares a size only with powers of two from `LARGE` on, and a row's length only with
`SHORT_ROW` and `LONG_ROW`, so it does the same for all the shapes that pass. A call that fails a guard is recorded.
"""

import ast
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from itertools import product
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from actkit.fusion.capture.attributes import is_passive
from actkit.fusion.capture.expressions import OPERATOR_NAMES
from actkit.fusion.lazy import passes
from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import LARGE, NUMBER_METAS, Unfused, array_meta
from actkit.fusion.lazy.values import walk
from actkit.fusion.numpy_ops import complex_parts, elementwise, reductions
from actkit.fusion.numpy_ops.operands import has_large, is_array, meta_of, shape_of
from actkit.fusion.numpy_ops.table import HANDLERS, METHODS
from actkit.fusion.numpy_ops.templates import key_of, number_array
from actkit.ir.program import Shape

Replay = Callable[..., Any]  # takes the values of the function's parameters; gives its result, or None to decline

# These record their operands in order, and no number's value matters to them, unless it is an exponent.
_TAKING_ANY_NUMBER = {elementwise.operate, elementwise.operate_in_place, elementwise.call_ufunc}
_TAKING_ANY_NUMBER |= {elementwise.clip, elementwise.where}
_REPLAYED = {*_TAKING_ANY_NUMBER, elementwise.convert, elementwise.round_, elementwise.nan_to_num}
_REPLAYED |= {complex_parts.absolute, reductions.reduce, reductions.average}
_POWERS = operator.pow, operator.ipow, np.power
_OF_PYTHON = {*map(id, (*elementwise.OPERATORS, *elementwise.IN_PLACE, *vars(math).values(), int, float, min, max))}


class _Term(NamedTuple):
    value: Any
    name: str | None = None  # the replay's variable, if the value may be another there


class Interpreter:
    """It raises an exception for whatever it cannot replay, having written to no array but its own."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.variables = function, dict[str, _Term]()
        self.guards, self.constants = list[str](), dict[str, Any]()  # the replay's first lines, and its globals
        self.inputs: dict[int, tuple[Any, str]] = {}  # by an array's identity, that array and its expression
        self.views: dict[int, tuple[Any, _Term]] = {}  # likewise, each of the caller's arrays and its stand-in
        self.lengths: dict[int, int] = {}  # by axis, from the last

    def call(self, definition: ast.FunctionDef | ast.Lambda, values: Sequence[Any]) -> tuple[Any, Replay]:
        """The call's result, and its replay."""
        args, body, passes_run = definition.args, definition.body, pending.passes_run
        names = [each.arg for each in (*args.posonlyargs, *args.args, *args.kwonlyargs)]
        _require(not (args.vararg or args.kwarg))
        self.variables = {name: self._read(f"a{at}", values[at]) for at, name in enumerate(names)}
        returned = self._run(body) if isinstance(body, list) else body
        items = returned.elts if isinstance(returned, ast.Tuple) else None
        results = [self._term(each).value for each in items or [returned]]
        _require(all(type(each) is Deferred for each in results))  # the launch refuses one that is given twice

        found, ending = self._pass(results, roots := [*map(_root, results)])
        pending.flush(roots)
        _require(pending.passes == {found} and pending.passes_run == passes_run + 1)

        head = f"def replay({', '.join(f'a{at}' for at in range(len(names)))}):"
        lines = ["try:", *(f" {line}" for line in self.guards), "except Exception: return", *ending]
        text = "\n ".join([head, *lines, "return results" if items else "return results[0]"])
        # Without the GIL, a function that is not nested would keep the closure's arrays until a collection.
        code = compile(text, "<replay>", "exec").co_consts[0]
        replay = FunctionType(code.replace(co_flags=code.co_flags | inspect.CO_NESTED), self.constants)
        return tuple(each.array for each in results) if items else results[0].array, replay

    def _pass(self, results: list[Deferred], roots: list[Any]) -> tuple[passes.Pass, list[str]]:
        """The pass, and the lines that run it."""
        found, arrays = passes.find(values := [root.value for root in roots], np.ndarray, pending.is_fast)
        for value in walk(values):
            if value.op and value.op.program.reductions:
                kept, count = self._spelled(value.shape), value.args[-1].array
                reduced = [each for each in self._spelled(value.args[0].shape) if each not in kept]
                self.inputs[id(count)] = count, f"{self._constant(np.array)}({' * '.join(['1.0', *reduced])})"
                for (axis, length), limit in product(self.lengths.items(), (reductions.SHORT_ROW, reductions.LONG_ROW)):
                    self._guard(f"(n{axis} < {limit}) is {length < limit}")
        _require(all(id(each) in self.inputs or not each.ndim for each in arrays))
        inputs = [self.inputs[id(each)][1] if id(each) in self.inputs else self._constant(each) for each in arrays]

        made, outs = [], []
        for at, (result, root) in enumerate(zip(results, roots)):
            own = self._spelled(root.lengths)
            lengths = (each for each in own if each != "1")
            shape = [next(lengths) if length > 1 else "1" for length in result.lengths]
            made.append(f"{self._constant(result.meta.new_array)}({_tuple(shape)})")
            outs.append(f"results[{at}]" + f".reshape({_tuple(own)})" * (result is not root))
        return found, [f"results = {_tuple(made)}", f"{self._constant(found.launch)}({_tuple(inputs)}, {_tuple(outs)})"]

    # The function's syntax

    def _run(self, statements: list[ast.stmt]) -> ast.expr:
        """Gives the expression that is returned."""
        for statement in statements:
            match statement:
                case ast.Return(ast.expr() as value):
                    return value
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self.variables[name] = self._term(value)
                case ast.AugAssign(ast.Name(name), op, value):
                    self.variables[name] = self._apply(_operator(op, "i"), [self.variables[name], self._term(value)])
                case _:
                    _require(isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        raise Unfused("it returns nothing")

    def _term(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(value):
                return _Term(value)
            case ast.Tuple(items):
                return _Term(tuple(self._fixed(self._term(item)) for item in items))
            case ast.Name(name):
                return self.variables[name] if name in self.variables else self._nonlocal(name)
            case ast.Attribute(owner, name):
                return self._attribute(self._term(owner), name)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._apply(_operator(op), [self._term(left), self._term(right)])
            case ast.UnaryOp(op, operand):
                return self._apply(_operator(op), [self._term(operand)])
            case ast.Call():
                return self._call(node)
        raise Unfused("its syntax is not replayed")

    def _call(self, node: ast.Call) -> _Term:
        owner, name = (self._term(f.value), f.attr) if isinstance(f := node.func, ast.Attribute) else (None, "")
        if owner and is_array(owner.value):
            (function, handler), args = METHODS[name], [owner]
        else:
            callee = self._attribute(owner, name) if owner else self._term(node.func)
            function, handler, args = callee.value, None, []
            self._guard(f"{callee.name} is {self._constant(function)}")
        args += map(self._term, node.args)
        return self._apply(function, args, {each.arg: self._term(each.value) for each in node.keywords}, handler)

    def _nonlocal(self, name: str) -> _Term:
        function, code = self.function, self.function.__code__
        _require(name not in code.co_varnames and not name.startswith("__"))  # such a name may be mangled
        if name in code.co_freevars:
            cell = (function.__closure__ or ())[code.co_freevars.index(name)]
            return self._read(f"{self._constant(cell)}.cell_contents", cell.cell_contents)
        if name not in (namespace := function.__globals__):
            self._guard(f"{name!r} not in {self._constant(namespace)}")
            namespace = function.__builtins__
        return self._read(f"{self._constant(namespace)}[{name!r}]", namespace[name])

    def _attribute(self, owner: _Term, name: str) -> _Term:
        if is_array(value := owner.value) and name == "dtype":
            return _Term(meta_of(value).dtype)
        _require(owner.name and is_passive(value, name) and not (name.startswith("__") or isinstance(value, type)))
        return self._read(f"{owner.name}.{name}", getattr(value, name))

    # Operations

    def _apply(self, function: Any, args: list[_Term], keywords: Any = None, handler: Any = None) -> _Term:
        handler, terms = handler or HANDLERS.get(id(function)), [*args, *(keywords or {}).values()]
        values, named = [each.value for each in args], {name: each.value for name, each in (keywords or {}).items()}
        if not (arrays := [each.value for each in terms if is_array(each.value)]):
            return self._on_numbers(function, args, named)
        _require((kind := getattr(handler, "func", handler)) in _REPLAYED)
        # If the operands' memory orders differ, the result's depends on which of them own their memory.
        orders = {(meta.shape, meta.axes) for meta in map(meta_of, arrays)}
        _require(len(orders) == len(dict(orders)) and has_large(arrays))

        result = handler(function, *values, **named)
        self._guard_size(shape_of(_root(result)))
        # A number becomes an input of the pass if it is known which leaf it has become. Any other must not change.
        takes_any = kind in _TAKING_ANY_NUMBER and not named and len(leaves := result.value.args) == len(terms)
        if function in _POWERS and type(exponent := values[-1]) in (int, float):
            takes_any &= type(exponent) is float and exponent not in elementwise.SPECIAL_EXPONENTS
            if takes_any and args[-1].name:
                self._guard(f"{args[-1].name} not in {elementwise.SPECIAL_EXPONENTS}")
        for at, term in enumerate(terms):
            if takes_any and term.name and type(term.value) in NUMBER_METAS:
                number = leaves[at].array
                converted = f"{self._constant(number_array)}({term.name}, {self._constant(number.dtype)})"
                self.inputs[id(number)] = number, self._assign(converted)  # which may fail, even if nothing reads it
            elif not is_array(term.value):
                self._fixed(term)
        return _Term(result)

    def _on_numbers(self, function: Any, args: list[_Term], keywords: dict[str, Any]) -> _Term:
        """The replay repeats Python's arithmetic. NumPy's may warn, so its result must be a constant."""
        _require(not keywords and all(type(each.value) in NUMBER_METAS for each in args))
        if id(function) in _OF_PYTHON and not any(isinstance(each.value, np.generic) for each in args):
            value = function(*(each.value for each in args))
            if not any(each.name for each in args):
                return _Term(value)
            operands = [each.name or self._constant(each.value) for each in args]
            return self._read(f"{self._constant(function)}({', '.join(operands)})", value)
        _require(id(function) in _OF_PYTHON or id(function) in HANDLERS)
        with np.errstate(all="raise"):
            return _Term(function(*map(self._fixed, args)))

    # Guards

    def _read(self, expression: str, value: Any) -> _Term:
        """The handlers get a read-only view of an array, so they refuse to write to it."""
        name = self._assign(expression)
        self._guard(f"type({name}) is {self._constant(type(value))}")
        if not is_array(value):
            return _Term(value, name)
        if id(value) in self.views:
            self._guard(f"{name} is {self.views[id(value)][1].name}")
            return self.views[id(value)][1]
        (view := np.ndarray.view(value)).flags.writeable = False  # this refuses CuPy's arrays
        self.inputs[id(view)], self.views[id(value)] = (view, name), (value, _Term(view, name))
        self._guard(f"{self._constant(array_meta)}({name}) is {self._constant(array_meta(value))}")
        for axis, length in enumerate(value.shape[::-1], 1):
            if length > 1 and axis in self.lengths:
                _require(length == self.lengths[axis])
                self._guard(f"{name}.shape[-{axis}] == n{axis}")
            elif length > 1:
                self.lengths[axis] = length
                self.guards.append(f"n{axis} = {name}.shape[-{axis}]")
        self._guard_size(value.shape)
        return _Term(view, name)

    def _fixed(self, term: _Term) -> Any:
        """The term's value, which a replay must have too."""
        if term.name:
            self._guard(f"{self._constant(key_of)}({term.name}) == {self._constant(key_of(term.value))}")
        return term.value

    def _guard_size(self, shape: Shape) -> None:
        size = " * ".join(self._spelled(shape)) or "1"
        self._guard(f"({size} // {LARGE}).bit_length() == {(math.prod(shape) // LARGE).bit_length()}")

    def _assign(self, expression: str) -> str:
        name = f"v{len(self.guards)}"
        self.guards.append(f"{name} = {expression}")
        return name

    def _guard(self, condition: str) -> None:
        if (line := f"if not ({condition}): return") not in self.guards:
            self.guards.append(line)

    def _spelled(self, shape: Shape) -> list[str]:
        return [f"n{len(shape) - at}" if length > 1 else "1" for at, length in enumerate(shape)]

    def _constant(self, value: Any) -> str:
        self.constants[name := f"c{id(value)}"] = value
        return name


def _require(condition: Any) -> None:
    if not condition:
        raise Unfused("it is not replayed")


def _root(array: Any) -> Any:
    """A reduction's root keeps the reduced axes, so its others are where the operands have them."""
    return array.root if type(array) is Deferred and array.root is not None else array


def _operator(op: ast.AST, prefix: str = "") -> Any:
    return getattr(operator, f"__{prefix}{OPERATOR_NAMES[type(op).__name__]}__")


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{each}, ' for each in items)})"
