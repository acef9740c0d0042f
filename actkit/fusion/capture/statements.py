"""Put the hooks into a function's statements. Each site (see sites.py) keeps a plain copy beside them."""

import ast
import copy
import pickle
from collections import Counter
from functools import cache
from types import CodeType
from typing import Any

from actkit.fusion.capture.expressions import (
    COMPREHENSIONS,
    HOOKS,
    SCOPES,
    ExpressionRewriter,
    InPlace,
    hook_call,
    is_flat,
    located,
    location_of,
    names_in,
    own_nodes,
    thunk,
)
from actkit.fusion.lazy.metadata import Unfused
from actkit.fusion.lazy.profile import SITES

Function = ast.FunctionDef | ast.Lambda

# These read the calling frame's variables. The built-in ones need them concrete; the methods, such as numexpr's, can
# make do with deferred arrays, but not with cleared variables.
_FRAME_FUNCTIONS = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint"})
_FRAME_METHODS = frozenset({"evaluate", "eval", "query", "_getframe", "currentframe", "set_trace"})
_KNOWN_SYNTAX = """FunctionDef AsyncFunctionDef ClassDef Return Delete Assign TypeAlias AugAssign AnnAssign For While If
With Match Raise Try TryStar Assert Import ImportFrom Global Nonlocal Expr Pass Break Continue BoolOp NamedExpr BinOp
UnaryOp Lambda IfExp Dict Set ListComp SetComp DictComp GeneratorExp Compare Call FormattedValue JoinedStr Constant
Attribute Subscript Starred Name List Tuple Slice""".split()  # noqa: SIM905
_SITES = (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Assert, ast.For, ast.While)
_FEW_ROUNDS = 8  # of a loop, as over an image's channels
_WORK = (ast.Call, ast.BinOp, ast.AugAssign, ast.Subscript, ast.Attribute, ast.For, ast.While, ast.Lt, ast.Gt, ast.Eq)

# In the fused function itself, `sites` starts as a function of the arguments that gives the call, or the result of
# its replay: see running.py. A plain call is listed too, so that the fused functions which it calls have its bits.
_OUTERMOST = """
if (sites := sites(*arguments, *gathered, *keywords.values())) is None:
    calls = hooks.pending.calls
    try:
        calls.append(None)
        plain
    finally: calls.pop()
elif hooks.type_(sites) is hooks.Moved:
    return sites.pop()
else:
    call = sites
    try:
        with call as sites:
            if sites is None: plain
            else: hooked
    except:
        call.close()
        raise
"""
# A trial is left however its site ends. Its steps are expressions for the reason that `_UNDEFER` gives.
_SITE = """
trial = sites[number].enter()
try:
    if trial is None or (trial and trial.is_plain):
        entry
        plain
    else:
        hooked
    trial and trial.complete()
finally:
    trial and trial.leave()
"""
# A comprehension has no statements, so it is a site of its own, lest the rest of its statement pin it to its hooks.
_COMPREHENSION = """
hooks.after_comprehension(
    plain if hooks.before_loop() or (trial := sites[number].enter()) is None or (trial and trial.is_plain) else hooked,
    trial,
    trial := None,
)
"""
_AROUND_COMPREHENSIONS = """
trial = None
try: statement
finally:
    trial and trial.leave()
"""
# With an `if` statement here, Python 3.14 would stop borrowing references after it, and `resize` would refuse.
_UNDEFER = """
try:
    x = x.materialize() if hooks.type_(x) is hooks.Deferred else x
except hooks.Unbound: pass
"""
_UNDEFER_ITEMS = "x = hooks.concrete_items(x)"
# The manager is kept in a variable, for the hook to see it again at the end of the block.
_LEAVING = """
try: body
finally:
    hooks.entered(manager)
    del manager
"""


def _code(text: str, place: ast.AST, **parts: Any) -> list[Any]:
    """The statements in the text. A name in it is replaced by its part: a name, an expression or some statements."""
    at = location_of(place)
    for part in parts.values():
        for node in () if type(part) is str else part if type(part) is list else [part]:
            located(node, place)
    return [*_builder(text)(at, {"hooks": ast.Constant(HOOKS, **at), "sites": SITES, **parts})]


@cache
def _builder(text: str) -> Any:
    """A function of a location and the parts that builds the text's tree. Copying a parsed one is much slower."""

    def source(node: Any) -> str:
        if type(node) is list:
            return f"[{', '.join(map(source, node))}]"
        if type(node) is ast.Name:
            return f"(Name(x, {source(node.ctx)}, **at) if type(x := parts[{node.id!r}]) is str else x)"
        if type(node) is ast.Expr and type(node.value) is ast.Name:
            return f"*parts[{node.value.id!r}]"
        if isinstance(node, ast.AST):
            fields = [source(getattr(node, field)) for field in node._fields] + ["**at"] * bool(node._attributes)
            return f"{type(node).__name__}({', '.join(fields)})"
        return repr(node)

    return eval(f"lambda at, parts: {source(ast.parse(text).body)}", {**vars(ast)})


def rewritten(function: Function, code: CodeType, is_outermost: bool) -> ast.FunctionDef:
    """A new definition. It has no decorators or defaults, as only its code is used."""
    value = function.body
    body: Any = value if isinstance(value, list) else [located(ast.Return(value), value)]
    plain = ast.Module(body, [])
    hooked = _copied(plain)
    for node in own_nodes(hooked):
        if isinstance(node, ast.expr | ast.stmt) and type(node).__name__ not in _KNOWN_SYNTAX:
            raise Unfused(f"it has syntax that actkit does not know ({type(node).__name__})")
    if frame_functions := {name.id for name in names_in(hooked)} & _FRAME_FUNCTIONS:
        raise Unfused(f"it uses {min(frame_functions)}, which may read its variables")
    args, rewriter = copy.copy(function.args), _Rewriter(function.args, hooked, plain, code, is_outermost)
    head = ast.Pass(lineno=code.co_firstlineno, col_offset=0, end_lineno=code.co_firstlineno, end_col_offset=0)
    args.kwonlyargs, args.defaults = [*args.kwonlyargs, located(ast.arg(SITES), head)], []
    args.kw_defaults = [None] * len(args.kwonlyargs)
    (clone,) = _code("def _(): body", head, body=rewriter.body(head))
    clone.name, clone.args = code.co_name, args
    return clone  # type: ignore[no-any-return]


class _Rewriter(ExpressionRewriter):
    def __init__(self, args: ast.arguments, body: Any, plain: Any, code: CodeType, is_outermost: bool) -> None:
        nodes = [*own_nodes(body)]
        self._args, self._body, self._is_outermost, self._count = args, body, is_outermost, 0
        self._trials: dict[ast.AST, str] = {}  # the variable of each comprehension that is a site
        # These go to the top, as one may not follow a use of its names in another copy.
        self._declarations = [copy.copy(node) for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        plain = _copied(plain) if self._declarations else plain  # nothing else changes it
        self._plain: dict[Any, Any] = dict(zip((body, *nodes), (plain, *own_nodes(plain))))
        for node in (node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)):
            node.__class__ = self._plain[node].__class__ = ast.Pass  # type: ignore[assignment]
        shared = {name.id for node in nodes if isinstance(node, (*SCOPES, ast.pattern)) for name in names_in(node)}
        shared |= {name for node in self._declarations for name in node.names}
        # A comprehension's variable is its own: elsewhere in the function, that name may be a global.
        inner = {name for node in nodes if isinstance(node, ast.comprehension) for name in names_in(node.target)}
        assigned = {name.id for name in {*nodes} - inner if isinstance(name, ast.Name) and type(name.ctx) is ast.Store}
        self._parameters = [node.arg for node in ast.iter_child_nodes(args) if isinstance(node, ast.arg)]
        self._gathering = [each.arg for each in (args.vararg, args.kwarg) if each]
        self._passed_on = {name for name in self._gathering if name not in shared and _is_only_passed_on(name, body)}
        inspects = any(isinstance(node, ast.Attribute) and node.attr in _FRAME_METHODS for node in nodes)
        last_reads = set() if inspects else _last_reads(body)
        super().__init__({*self._parameters, *assigned} - shared, last_reads, code.co_qualname)
        guards = (node for node in nodes if isinstance(node, ast.Try | ast.TryStar | ast.With))
        self._not_final = {node for guard in guards for node in own_nodes(guard)}  # more may run after such a return

    def body(self, head: ast.AST) -> list[ast.stmt]:
        args, entry = self._args, [*self._declarations]
        if self._is_outermost:
            arguments = ast.Tuple([_load(x) for x in self._parameters if x not in self._gathering], ast.Load())
            gathered = args.vararg.arg if args.vararg else ast.Tuple([], ast.Load())
            keywords = args.kwarg.arg if args.kwarg else ast.Dict([], [])
            forms = {"plain": self._plain[self._body].body, "hooked": self.block(self._body.body)}
            parts = {"call": self._temporary(), "calls": self._temporary(), **forms}
            return entry + _code(_OUTERMOST, head, arguments=arguments, gathered=gathered, keywords=keywords, **parts)
        for each in (*args.posonlyargs, *args.args):
            entry += _code("if hooks.type_(x) is hooks.Moved: x = x.pop()", head, x=each.arg)
        for name in self._parameters:  # those that are not lazy places are materialized
            if name in self._gathering and name not in self._passed_on:
                entry += _code(_UNDEFER_ITEMS, head, x=name)
            elif name not in self._lazy_names:
                entry += _code(_UNDEFER, head, x=name)
        return [*entry, *self.block(self._body.body)]

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [located(new, old) for old in statements for new in self._with_loops(old)]

    def _with_loops(self, node: ast.stmt) -> list[ast.stmt]:
        parts = own_nodes(node, (*SCOPES, *COMPREHENSIONS, ast.stmt))
        long = [each for each in parts if isinstance(each, COMPREHENSIONS) and any(map(_may_be_long, each.generators))]
        before = _code("hooks.before_loop()", node) if long or _may_be_long(node) else []
        inner = [each for each in long if each is not getattr(node, "value", None)]
        if not (inner and isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.Return)):
            return before + self._site(node)
        self._trials |= dict.fromkeys(inner, trial := self._temporary())
        before += self._undeferring(node, inner)
        return before + _code(_AROUND_COMPREHENSIONS, node, trial=trial, statement=self._site(node))

    def comprehension(self, node: ast.expr, hooked: ast.expr) -> ast.expr:
        if node not in self._trials:
            return hooked
        self._count += 1
        parts = {"trial": self._trials[node], "number": ast.Constant(self._count), "plain": self._plain[node]}
        return _code(_COMPREHENSION, node, hooked=hooked, **parts)[0].value  # type: ignore[no-any-return]

    def _site(self, node: ast.stmt) -> list[ast.stmt]:
        """The site of an `if` is only its test, so that each branch has verdicts of its own."""
        plain, name = self._plain.get(node, node), self._temporary()
        if isinstance(node, ast.If) and _has_work(node.test):
            tests = plain.test, self.through("used", node.test)
            forms = [_code("x = True if test else False", node, x=name, test=test) for test in tests]
            choice = self._choice(node, *forms)
            return [*choice, ast.If(_load(name), self.block(node.body), self.block(node.orelse))]
        if isinstance(node, ast.Return) and node.value:
            value = self._argument(node.value) if isinstance(node.value, ast.Tuple) else self.lazy(node.value)
            forms = [_code("x = value", node, x=name, value=each) for each in (plain.value, value)]
            choice = self._choice(node, *forms)
            hook = "hooks.concrete" if node in self._not_final else "hooks.finished"
            return [*choice, *_code(f"return {hook}(x)" if self._is_outermost else "return x", node, x=name)]
        is_site = isinstance(node, _SITES) and _has_work(node)
        return self._choice(node, [plain], self._statement(node)) if is_site else self._statement(node)

    def _choice(self, place: ast.AST, plain: list[Any], hooked: list[ast.stmt]) -> list[ast.stmt]:
        trial, number, entry = self._temporary(), ast.Constant(self._count), self._undeferring(place, plain)
        return _code(_SITE, place, trial=trial, number=number, entry=entry, plain=plain, hooked=hooked)

    def _undeferring(self, place: ast.AST, plain: list[Any]) -> list[Any]:
        nodes = own_nodes(ast.Module(plain, []), ())
        read = {name.id for name in nodes if isinstance(name, ast.Name) and type(name.ctx) is ast.Load}
        read |= {name.id for node in nodes if isinstance(node, ast.AugAssign) for name in names_in(node.target)}
        texts = {x: _UNDEFER_ITEMS if x in self._passed_on else _UNDEFER for x in sorted(read & self._lazy_names)}
        return [each for x, text in texts.items() for each in _code(text, place, x=x)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "resize"))):  # which counts the references to its array
                return [*_code("hooks.flushed()", node), *self._undeferring(node, [node]), node]
            case ast.Expr(value):
                node.value = self.lazy(value)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                return [self._assignment(target, value)]
            case ast.AnnAssign():
                pass
            case ast.AugAssign():
                return self._augmented(node)
            case ast.For() | ast.While() if len(node.body) > 1:  # its body is a site too, judged after a few rounds
                self._children(node)
                node.body = self._choice(node, self._plain[node].body, node.body)
            case ast.With():
                return self._with(node)
            case ast.Import() | ast.ImportFrom():
                return _code("with hooks.importing(): statement", node, statement=[node])
            case _ if isinstance(node, SCOPES):
                return [*_code("hooks.flushed()", node), node]
            case _:
                self._children(node)
        return [node]

    def _assignment(self, target: ast.expr, value: ast.expr) -> ast.stmt:
        if isinstance(target, ast.Subscript):
            parts = self.lazy(value), self.lazy(target.value), self._index(target.slice)
            return ast.Expr(thunk("store", target, *parts))
        if not isinstance(target, ast.Tuple | ast.List):
            new = self.through("held" if self._is_lazy(target) else "concrete", value)
            return ast.Assign([self._target(target)], new)
        if not all(map(self._is_lazy, target.elts)):
            return ast.Assign([self._target(target)], self.through("used" if is_flat(target) else "flushed", value))
        if isinstance(value, ast.Tuple) and not any(isinstance(x, ast.Starred) for x in value.elts):
            value.elts = [self.through("held", each) for each in value.elts]
            return ast.Assign([target], value)
        return ast.Assign([target], hook_call("held_items", value, self.lazy(value), ast.Constant(len(target.elts))))

    def _augmented(self, node: ast.AugAssign) -> list[ast.stmt]:
        """Rewrite it as `x = operator.iadd(x, value)`, with the parts of the target evaluated once."""
        target, before, after = node.target, [], []
        for field, rewritten in [("value", self.lazy), ("slice", self._index)]:
            if part := getattr(target, field, None):
                before += _code("x = part", node, x=(name := self._temporary()), part=rewritten(part))
                after += _code("del x", node, x=name)
                setattr(target, field, located(_load(name), part))
        read = copy.copy(target)
        read.ctx = ast.Load()
        return [*before, self._assignment(target, located(InPlace(read, node.op, node.value), node)), *after]

    def _with(self, node: ast.With) -> list[ast.stmt]:
        (item, *others), name = node.items, self._temporary()
        keeping = _code("x = manager", node, x=name, manager=self.through("entered", item.context_expr))
        body = self.block([located(ast.With(others, node.body), node)] if others else node.body)
        manager = located(_load(name), item.context_expr)
        node.items = [ast.withitem(manager, item.optional_vars and self._target(item.optional_vars))]
        node.body = _code(_LEAVING, node, body=body, manager=name)
        return [*keeping, node]

    def _temporary(self) -> str:
        self._count += 1
        return f".actkit{self._count}"


def _copied(tree: ast.AST) -> Any:
    return pickle.loads(pickle.dumps(tree))  # quicker than deepcopy


def _may_be_long(loop: ast.AST) -> bool:
    match getattr(loop, "iter", None):
        case ast.Call(ast.Name("range"), [ast.Constant(int(count))]):
            return count > _FEW_ROUNDS
        case ast.Tuple() | ast.List():
            return False
    return isinstance(loop, ast.For | ast.While | ast.comprehension)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _has_work(node: ast.AST) -> bool:
    """Whether its hooks are likely to take longer than asking if they are needed."""
    return any(isinstance(each, _WORK) for each in own_nodes(node, (), [node]))


def _is_only_passed_on(name: str, function: ast.Module) -> bool:
    """Whether *args or **keywords are only unpacked into calls, as in a decorator's wrapper, and so reach a hook."""
    calls = [node for node in own_nodes(function) if isinstance(node, ast.Call)]
    passed = {each.value for call in calls for each in call.args if isinstance(each, ast.Starred)}
    passed |= {each.value for call in calls for each in call.keywords if each.arg is None}
    return passed.issuperset(each for each in names_in(function) if each.id == name)


def _last_reads(body: ast.AST) -> set[ast.Name]:
    """Reads after which a variable's value is surely not needed: it is replaced at once, or never mentioned again."""
    remaining, found = Counter(name.id for name in names_in(body)), set[ast.Name]()

    def visit(node: ast.AST, repeats: bool, resumes: bool) -> None:
        if isinstance(node, ast.Assign | ast.Return | ast.Expr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else []
            remaining.subtract(name.id for name in names_in(node))
            replaced = {target.id for target in targets if isinstance(target, ast.Name) and not resumes}
            ends = isinstance(node, ast.Return) and not resumes
            for name in _final_mentions(node.value, targets):
                if ends or name.id in replaced or not (repeats or remaining[name.id]):
                    found.add(name)
        elif isinstance(node, (ast.expr, *SCOPES)):
            remaining.subtract(name.id for name in names_in(node))
        else:
            repeats |= isinstance(node, ast.For | ast.While)
            resumes |= isinstance(node, ast.Try | ast.TryStar | ast.With)  # an exception may be caught
            for child in ast.iter_child_nodes(node):
                visit(child, repeats, resumes)

    visit(body, False, False)
    return found


def _final_mentions(value: ast.expr, targets: list[ast.expr]) -> list[ast.Name]:
    """The last read of each name in a statement, where Python's order of evaluation is that of the fields."""
    nodes = [value, *own_nodes(value)]
    unordered = [node for node in nodes if isinstance(node, (ast.Dict, ast.NamedExpr, *COMPREHENSIONS))]
    excluded = {name.id for node in (*unordered, *targets) if not isinstance(node, ast.Name) for name in names_in(node)}
    last = {node.id: node for node in nodes if isinstance(node, ast.Name)}
    return [node for name, node in last.items() if name not in excluded]
