"""Put the hooks into a function's syntax tree.

Each expression is rewritten for one of two kinds of place. A *lazy* place can hold a deferred array: a local variable,
an argument of a hook, a returned value. Every other place gets a concrete one, through the hook that suits its use.
That is the default, so syntax that this module does not know is safe too.

Nested functions, lambdas, classes and generator expressions are left as they are, since any code may run them at any
time. So the variables that they mention are never lazy.
"""

import ast
import copy
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

Function = ast.FunctionDef | ast.Lambda

HOOKS = "\0actkit's hooks"  # a constant that stands for their module until the code is compiled

_OPERATORS = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod", "Pow": "pow"},
    **{"LShift": "lshift", "RShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor", "MatMult": "matmul"},
    **{"Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "Eq": "eq", "NotEq": "ne"},
    **{"USub": "neg", "UAdd": "pos", "Invert": "invert"},
}
_SCOPES: tuple[type, ...] = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
_SCOPES += (getattr(ast, "TypeAlias", ast.Lambda),)  # new in Python 3.12
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
# These read the calling frame's variables. The built-in ones need them concrete; the methods, such as numexpr's, can
# make do with deferred arrays, but not with cleared variables.
_FRAME_FUNCTIONS = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint"})
_FRAME_METHODS = frozenset({"evaluate", "eval", "query", "_getframe", "currentframe", "set_trace"})


def rewrite(function: Function, qualified_name: str) -> None:
    """Rewrite the tree in place. A function that looks at its own frame is left as it is."""
    if not any(isinstance(node, ast.Name) and node.id in _FRAME_FUNCTIONS for node in ast.walk(function)):
        _Rewriter(function, qualified_name).function(function)
        ast.fix_missing_locations(function)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under a node, in the order of their fields, without entering nested scopes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _own_nodes(child)


def _names(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name)]


def _hook_attribute(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(HOOKS), name, ast.Load())


def _hook(name: str, place: ast.AST, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.expr:
    return ast.copy_location(ast.Call(_hook_attribute(name), list(args), keywords or []), place)


def _thunk(name: str, place: ast.AST, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.expr:
    return ast.copy_location(ast.Call(_hook(name, place, *args, keywords=keywords), [], []), place)


def _operator(name: str) -> ast.expr:
    return ast.Attribute(_hook_attribute("operators"), f"__{name}__", ast.Load())


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), value)


class _InPlace(ast.BinOp):
    """The operation of an augmented assignment."""


class _Rewriter:
    def __init__(self, function: Function, qualified_name: str) -> None:
        classes = [name for name, inner in pairwise(qualified_name.split(".")) if "<locals>" not in (name, inner)]
        self._private_prefix = f"_{classes[-1].lstrip('_')}" if classes else ""
        body = ast.Module(function.body, []) if isinstance(function, ast.FunctionDef) else ast.Expr(function.body)
        nodes = [*_own_nodes(body)]
        shared = {name.id for node in nodes if isinstance(node, _SCOPES) for name in _names(node)}
        shared |= {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
        shared |= {name.id for node in nodes if isinstance(node, ast.pattern) for name in _names(node)}
        # A comprehension's variable is its own: elsewhere in the function, that name may be a global.
        inner = {name for node in nodes if isinstance(node, ast.comprehension) for name in _names(node.target)}
        assigned = {name.id for name in {*nodes} - inner if isinstance(name, ast.Name) and type(name.ctx) is ast.Store}
        self._parameters = [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]
        self._lazy_names = {*self._parameters, *assigned} - shared
        inspects = any(isinstance(node, ast.Attribute) and node.attr in _FRAME_METHODS for node in nodes)
        self._last_reads = set() if inspects else _last_reads(body)
        self._temporaries = 0

    def function(self, node: Function) -> None:
        """Parameters that are not lazy places are materialized on entry."""
        gathering = [each.arg for each in (node.args.vararg, node.args.kwarg) if each]
        entry = {
            name: _hook("concrete_items" if name in gathering else "concrete", node, _load(name))
            for name in self._parameters
            if name not in self._lazy_names or (name in gathering and not _is_only_passed_on(name, node))
        }
        if isinstance(node, ast.Lambda):
            before: list[ast.expr] = [ast.NamedExpr(ast.Name(name, ast.Store()), call) for name, call in entry.items()]
            body = self.lazy(node.body)
            node.body = ast.Subscript(ast.Tuple([*before, body], ast.Load()), ast.Constant(-1), ast.Load())
        else:
            node.body = [*(_assign(*each) for each in entry.items()), *self.block(node.body)]

    # Expressions

    def through(self, hook: str, node: ast.expr) -> ast.expr:
        """Rewrite an expression for a place that is not lazy, by passing it through a hook."""
        if isinstance(node, ast.Starred):
            return ast.copy_location(ast.Starred(self.through("used", node.value), node.ctx), node)
        if hook == "used" and isinstance(node, ast.BoolOp):  # with a hook around it, an operand would be tested twice
            node.values = [self.through("used", value) for value in node.values]
            return node
        is_concrete = hook in ("concrete", "held") and isinstance(node, ast.Name) and not self._is_lazy(node)
        return node if is_concrete or isinstance(node, ast.Constant) else _hook(hook, node, self.lazy(node))

    def lazy(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()) | ast.Call(ast.Name("super"), [], []):
                return node
            case ast.Name(name):
                return self._giving_up(node) if node in self._last_reads and name in self._lazy_names else node
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op).__name__ in _OPERATORS:
                function = _operator("i" * isinstance(node, _InPlace) + _OPERATORS[type(op).__name__])
                return _thunk("binary", node, function, self.lazy(left), self.lazy(right))
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                node.left = self.lazy(left)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [right]):
                same = _hook("are_same", node, self.lazy(left), self.lazy(right))
                return same if isinstance(test, ast.Is) else ast.copy_location(ast.UnaryOp(ast.Not(), same), node)
            case ast.UnaryOp(op, operand) if type(op).__name__ in _OPERATORS:
                return _thunk("call", node, _operator(_OPERATORS[type(op).__name__]), self.lazy(operand))
            case ast.Subscript(value, index):
                return _thunk("binary", node, _operator("getitem"), self.lazy(value), self._index(index))
            case ast.Attribute():
                return self._attribute("owner", node)
            case ast.Call():
                return self._call(node)
            case ast.UnaryOp():
                node.operand = self.through("used", node.operand)
            case ast.BoolOp(_, values):
                node.values = [*(self.through("used", value) for value in values[:-1]), self.lazy(values[-1])]
            case ast.IfExp(test, body, orelse):
                node.test, node.body, node.orelse = self.through("used", test), self.lazy(body), self.lazy(orelse)
            case ast.Tuple(items) | ast.List(items):
                node.elts = [self.through("concrete", item) for item in items]
            case ast.Lambda():
                node.args.defaults = [self.through("concrete", each) for each in node.args.defaults]
                node.args.kw_defaults = [each and self.through("concrete", each) for each in node.args.kw_defaults]
            case ast.GeneratorExp(_, [first, *_]):
                first.iter = self.through("used", first.iter)
            case _:
                self._children(node)
        return node

    def _giving_up(self, name: ast.Name) -> ast.expr:
        """`given_up(x, x := None) if type(x) is Deferred else x`"""
        is_deferred = ast.Compare(_hook("type_", name, name), [ast.Is()], [_hook_attribute("Deferred")])
        clearing = ast.NamedExpr(ast.Name(name.id, ast.Store()), ast.Constant(None))
        return ast.copy_location(ast.IfExp(is_deferred, _hook("given_up", name, name, clearing), name), name)

    def _attribute(self, hook: str, node: ast.Attribute) -> ast.expr:
        is_private = node.attr.startswith("__") and not node.attr.endswith("__")
        name = ast.Constant(self._private_prefix * is_private + node.attr)
        node.value = _hook(hook, node.value, self.lazy(node.value), name)
        return node

    def _call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Attribute):
            function = self._attribute("method_owner", node.func)
        else:
            function = self.through("concrete", node.func)
        args = [*map(self._argument, node.args)]
        for keyword in node.keywords:
            keyword.value = self._argument(keyword.value) if keyword.arg else self.through("used", keyword.value)
        return _thunk("call", node, function, *args, keywords=node.keywords)

    def _argument(self, node: ast.expr) -> ast.expr:
        """A list or tuple that is written out here is new, and goes to a hook first. So its items are lazy places."""
        if isinstance(node, ast.Tuple | ast.List):
            node.elts = [self.through("used", x) if isinstance(x, ast.Starred) else self.lazy(x) for x in node.elts]
        elif isinstance(node, ast.ListComp):
            node.elt = self.lazy(node.elt)
            for generator in node.generators:
                self._children(generator)
        else:
            return self.through("used", node) if isinstance(node, ast.Starred) else self.lazy(node)
        return _hook("parts", node, node)

    def _index(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Slice):
            bounds = (node.lower, node.upper, node.step)
            return _hook("slice_", node, *(self.through("concrete", each or ast.Constant(None)) for each in bounds))
        if isinstance(node, ast.Tuple):
            node.elts = [self._index(x) if isinstance(x, ast.Slice) else self.through("concrete", x) for x in node.elts]
            return node
        return self.lazy(node)

    def _target(self, node: ast.expr) -> ast.expr:
        """Rewrite a target that Python assigns to, or deletes, by itself."""
        match node:
            case ast.Attribute(value):
                node.value = self.through("flushed", value)
            case ast.Subscript(value, index):
                node.value, node.slice = self.through("concrete", value), _hook("flushed", index, self._index(index))
            case ast.Tuple(items) | ast.List(items):
                node.elts = [*map(self._target, items)]
            case ast.Starred(value):
                node.value = self._target(value)
        return node

    def _children(self, node: ast.AST) -> None:
        """The default for any syntax: each expression in the node is passed through the hook for its place."""

        def rewritten(child: Any, field: str) -> Any:
            if isinstance(child, list):
                is_block = child and isinstance(child[0], ast.stmt)
                return self.block(child) if is_block else [rewritten(each, field) for each in child]
            if isinstance(child, ast.expr) and field in ("target", "targets", "optional_vars"):
                return self._target(child)
            if isinstance(child, ast.expr):
                return self.through(_hook_for(node, field), child)
            if isinstance(child, ast.AST) and not isinstance(child, ast.pattern):
                self._children(child)
            return child

        for field, child in ast.iter_fields(node):
            setattr(node, field, rewritten(child, field))

    # Statements

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [ast.copy_location(new, old) for old in statements for new in self._statement(old)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Return(ast.Tuple() as value):
                node.value = self._argument(value)
            case ast.Expr(value) | ast.Return(value):
                node.value = value and self.lazy(value)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                return [self._assignment(target, value)]
            case ast.AnnAssign():
                pass
            case ast.AugAssign():
                return self._augmented(node)
            case ast.With():
                return self._with(node)
            case _ if isinstance(node, (*_SCOPES, ast.Import, ast.ImportFrom)):
                return [ast.Expr(_hook("flushed", node)), node]
            case _:
                self._children(node)
        return [node]

    def _is_lazy(self, target: ast.expr) -> bool:
        return isinstance(target, ast.Name) and target.id in self._lazy_names

    def _assignment(self, target: ast.expr, value: ast.expr) -> ast.stmt:
        if isinstance(target, ast.Subscript):
            parts = self.lazy(value), self.lazy(target.value), self._index(target.slice)
            return ast.Expr(_thunk("store", target, *parts))
        if not isinstance(target, ast.Tuple | ast.List):
            new = self.through("held" if self._is_lazy(target) else "concrete", value)
            return ast.Assign([self._target(target)], new)
        if not all(map(self._is_lazy, target.elts)):
            return ast.Assign([self._target(target)], self.through("used" if _is_flat(target) else "flushed", value))
        if isinstance(value, ast.Tuple) and not any(isinstance(x, ast.Starred) for x in value.elts):
            value.elts = [self.through("held", each) for each in value.elts]
            return ast.Assign([target], value)
        return ast.Assign([target], _hook("held_items", value, self.lazy(value), ast.Constant(len(target.elts))))

    def _augmented(self, node: ast.AugAssign) -> list[ast.stmt]:
        """Rewrite it as `x = operator.iadd(x, value)`, with the parts of the target evaluated once."""
        target, before, after = node.target, [], []
        for field, rewritten in [("value", self.lazy), ("slice", self._index)]:
            if part := getattr(target, field, None):
                before.append(_assign(name := self._temporary(), rewritten(part)))
                after.append(ast.Delete([ast.Name(name, ast.Del())]))
                setattr(target, field, ast.copy_location(_load(name), part))
        read = copy.copy(target)
        read.ctx = ast.Load()
        return [*before, self._assignment(target, ast.copy_location(_InPlace(read, node.op, node.value), node)), *after]

    def _with(self, node: ast.With) -> list[ast.stmt]:
        """The manager is kept in a variable, for the hook to see it again at the end of the block."""
        (item, *others), name = node.items, self._temporary()
        keeping = _assign(name, self.through("entered", item.context_expr))
        body = self.block([ast.copy_location(ast.With(others, node.body), node)] if others else node.body)
        leaving = [ast.Expr(_hook("entered", node, _load(name))), ast.Delete([ast.Name(name, ast.Del())])]
        manager = ast.copy_location(_load(name), item.context_expr)
        node.items = [ast.withitem(manager, item.optional_vars and self._target(item.optional_vars))]
        node.body = [ast.Try(body, [], [], leaving)]
        return [keeping, node]

    def _temporary(self) -> str:
        """A name that is no identifier, so no variable has it."""
        self._temporaries += 1
        return f".actkit{self._temporaries}"


def _is_only_passed_on(name: str, function: Function) -> bool:
    """Whether *args or **keywords are only unpacked into calls, as in a decorator's wrapper, and so reach a hook."""
    calls = [node for node in _own_nodes(function) if isinstance(node, ast.Call)]
    passed = {each.value for call in calls for each in call.args if isinstance(each, ast.Starred)}
    passed |= {each.value for call in calls for each in call.keywords if each.arg is None}
    return passed.issuperset(each for each in _names(function) if each.id == name)


def _is_flat(target: ast.expr) -> bool:
    """Whether assigning to it unpacks just one level, into variables."""
    return isinstance(target, ast.Tuple | ast.List) and all(isinstance(each, ast.Name) for each in target.elts)


def _hook_for(node: ast.AST, field: str) -> str:
    if isinstance(node, ast.For | ast.comprehension) and field == "iter":
        return "iterated" if isinstance(node.target, ast.Name) else "unpacked" if _is_flat(node.target) else "flushing"
    if field in ("test", "ifs", "guard"):
        return "used"
    is_only_stored = isinstance(node, ast.ListComp) or (isinstance(node, ast.Dict) and field == "values")
    return "concrete" if is_only_stored else "foreign"


def _last_reads(body: ast.AST) -> set[ast.Name]:
    """Reads after which a variable's value is surely not needed: it is replaced at once, or never mentioned again."""
    remaining, found = Counter(name.id for name in _names(body)), set[ast.Name]()

    def visit(node: ast.AST, repeats: bool, resumes: bool) -> None:
        if isinstance(node, ast.Assign | ast.Return | ast.Expr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else []
            remaining.subtract(name.id for name in _names(node))
            replaced = {target.id for target in targets if isinstance(target, ast.Name) and not resumes}
            ends = isinstance(node, ast.Return) and not resumes
            for name in _final_mentions(node.value, targets):
                if ends or name.id in replaced or not (repeats or remaining[name.id]):
                    found.add(name)
        elif isinstance(node, (ast.expr, *_SCOPES)):
            remaining.subtract(name.id for name in _names(node))
        else:
            repeats |= isinstance(node, ast.For | ast.While)
            resumes |= isinstance(node, ast.Try | ast.TryStar | ast.With)  # an exception may be caught
            for child in ast.iter_child_nodes(node):
                visit(child, repeats, resumes)

    visit(body, False, False)
    return found


def _final_mentions(value: ast.expr, targets: list[ast.expr]) -> list[ast.Name]:
    """The last read of each name in a statement, where Python's order of evaluation is that of the fields."""
    nodes = [value, *_own_nodes(value)]
    unordered = [node for node in nodes if isinstance(node, (ast.Dict, ast.NamedExpr, *_COMPREHENSIONS))]
    excluded = {name.id for node in (*unordered, *targets) if not isinstance(node, ast.Name) for name in _names(node)}
    last = {node.id: node for node in nodes if isinstance(node, ast.Name)}
    return [node for name, node in last.items() if name not in excluded]
