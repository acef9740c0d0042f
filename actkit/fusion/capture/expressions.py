"""Put the hooks into expressions.

Each expression is rewritten for one of two kinds of place. A *lazy* place can hold a deferred array: a local variable,
an argument of a hook, a returned value. Every other place gets a concrete one, through the hook that suits its use.

Nested functions, lambdas, classes and generator expressions are left as they are, since any code may run them at any
time. So the variables that they mention are never lazy.
"""

import ast
from itertools import pairwise
from typing import Any, TypeVar

HOOKS = "\0actkit's hooks"  # a constant that stands for their module until the code is compiled

OPERATOR_NAMES = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod", "Pow": "pow"},
    **{"LShift": "lshift", "RShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor", "MatMult": "matmul"},
    **{"Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "Eq": "eq", "NotEq": "ne"},
    **{"USub": "neg", "UAdd": "pos", "Invert": "invert"},
}
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
SCOPES: tuple[type, ...] = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
SCOPES += (getattr(ast, "TypeAlias", ast.Lambda),)  # new in Python 3.12
_LEAVES = frozenset({ast.Name, ast.Constant, ast.Load})
_Node = TypeVar("_Node", bound=ast.AST)


def own_nodes(node: ast.AST, closed: tuple[type, ...] = SCOPES, found: Any = None) -> list[ast.AST]:
    """The nodes under a node, in the order of their fields, without entering those that are `closed`.

    Walking trees is most of a first call's time, and this is several times as quick as `ast.walk`.
    """
    nodes: list[ast.AST] = [] if found is None else found
    for field in node._fields:
        for child in value if type(value := getattr(node, field, None)) is list else (value,):
            if isinstance(child, ast.AST):
                nodes.append(child)
                if type(child) not in _LEAVES and not isinstance(child, closed):
                    own_nodes(child, closed, nodes)
    return nodes


def names_in(node: ast.AST) -> list[ast.Name]:
    return [each for each in own_nodes(node, (), [node]) if type(each) is ast.Name]


def location_of(node: Any) -> dict[str, Any]:
    return {name: getattr(node, name) for name in ast.expr._attributes}


def located(node: _Node, place: ast.AST) -> _Node:
    """Give the place's location to a new node and the new ones under it. A walk of the finished tree would be slow."""
    if not hasattr(node, "lineno"):
        vars(node).update(location_of(place) if node._attributes else {})
        for child in ast.iter_child_nodes(node):
            located(child, place)
    return node


def _hook_attribute(name: str, **location: Any) -> ast.expr:
    return ast.Attribute(ast.Constant(HOOKS, **location), name, ast.Load(), **location)


def hook_call(name: str, place: ast.AST, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.expr:
    at = location_of(place)
    return ast.Call(_hook_attribute(name, **at), [located(arg, place) for arg in args], keywords or [], **at)


def thunk(name: str, place: ast.AST, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.expr:
    return ast.Call(hook_call(name, place, *args, keywords=keywords), [], [], **location_of(place))


def _operator(name: str) -> ast.expr:
    return ast.Attribute(_hook_attribute("operators"), f"__{name}__", ast.Load())


class InPlace(ast.BinOp):
    """The operation of an augmented assignment."""


class ExpressionRewriter:
    def __init__(self, lazy_names: set[str], last_reads: set[ast.Name], qualified_name: str) -> None:
        classes = [name for name, inner in pairwise(qualified_name.split(".")) if "<locals>" not in (name, inner)]
        self._private_prefix = f"_{classes[-1].lstrip('_')}" if classes else ""
        self._lazy_names, self._last_reads = lazy_names, last_reads

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        raise NotImplementedError

    def comprehension(self, node: ast.expr, hooked: ast.expr) -> ast.expr:
        raise NotImplementedError

    def _is_lazy(self, target: ast.expr) -> bool:
        return isinstance(target, ast.Name) and target.id in self._lazy_names

    def through(self, hook: str, node: ast.expr) -> ast.expr:
        """Rewrite an expression for a place that is not lazy, by passing it through a hook."""
        if isinstance(node, ast.Starred):
            return located(ast.Starred(self.through("used", node.value), node.ctx), node)
        if hook == "used" and isinstance(node, ast.BoolOp):  # with a hook around it, an operand would be tested twice
            node.values = [self.through("used", value) for value in node.values]
            return node
        is_concrete = hook in ("concrete", "held") and isinstance(node, ast.Name) and not self._is_lazy(node)
        return node if is_concrete or isinstance(node, ast.Constant) else hook_call(hook, node, self.lazy(node))

    def lazy(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()) | ast.Call(ast.Name("super"), [], []):
                return node
            case ast.Name(name):
                return self._giving_up(node) if node in self._last_reads and name in self._lazy_names else node
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op).__name__ in OPERATOR_NAMES:
                function = _operator("i" * isinstance(node, InPlace) + OPERATOR_NAMES[type(op).__name__])
                return thunk("binary", node, function, self.lazy(left), self.lazy(right))
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                node.left = self.lazy(left)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [right]):
                same = hook_call("are_same", node, self.lazy(left), self.lazy(right))
                return same if isinstance(test, ast.Is) else located(ast.UnaryOp(ast.Not(), same), node)
            case ast.UnaryOp(op, operand) if type(op).__name__ in OPERATOR_NAMES:
                return thunk("call", node, _operator(OPERATOR_NAMES[type(op).__name__]), self.lazy(operand))
            case ast.Subscript(value, index):
                return thunk("binary", node, _operator("getitem"), self.lazy(value), self._index(index))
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
        return self.comprehension(node, node) if type(node) in COMPREHENSIONS else node

    def _giving_up(self, name: ast.Name) -> ast.expr:
        """`given_up(x, x := None) if type(x) is Deferred else x`"""
        is_deferred = ast.Compare(hook_call("type_", name, name), [ast.Is()], [_hook_attribute("Deferred")])
        clearing = ast.NamedExpr(ast.Name(name.id, ast.Store()), ast.Constant(None))
        return located(ast.IfExp(is_deferred, hook_call("given_up", name, name, clearing), name), name)

    def _attribute(self, hook: str, node: ast.Attribute) -> ast.expr:
        is_private = node.attr.startswith("__") and not node.attr.endswith("__")
        name = ast.Constant(self._private_prefix * is_private + node.attr)
        node.value = hook_call(hook, node.value, self.lazy(node.value), name)
        return node

    def _call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Attribute):
            function = self._attribute("method_owner", node.func)
        else:
            function = self.through("concrete", node.func)
        args = [*map(self._argument, node.args)]
        for keyword in node.keywords:
            keyword.value = self._argument(keyword.value) if keyword.arg else self.through("used", keyword.value)
        return thunk("call", node, function, *args, keywords=node.keywords)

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
        return self.comprehension(node, hook_call("parts", node, node))

    def _index(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Slice):
            bounds = (node.lower, node.upper, node.step)
            return hook_call("slice_", node, *(self.through("concrete", each or ast.Constant(None)) for each in bounds))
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
                node.value = self.through("concrete", value)
                node.slice = hook_call("flushed", index, self._index(index))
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


def is_flat(target: ast.expr) -> bool:
    """Whether assigning to it unpacks just one level, into variables."""
    return isinstance(target, ast.Tuple | ast.List) and all(isinstance(each, ast.Name) for each in target.elts)


def _hook_for(node: ast.AST, field: str) -> str:
    if isinstance(node, ast.For | ast.comprehension) and field == "iter":
        return "iterated" if isinstance(node.target, ast.Name) else "unpacked" if is_flat(node.target) else "flushing"
    if field in ("test", "ifs", "guard"):
        return "used"
    is_only_stored = isinstance(node, ast.ListComp) or (isinstance(node, ast.Dict) and field == "values")
    return "concrete" if is_only_stored else "escaping"
