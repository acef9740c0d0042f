"""Compile a function again from its source, with the hooks in it. The result is its *clone*.

It is compiled inside empty functions and classes with the names of those around it, which keeps closures, `super()` and
private names as they were. The source is trusted only if it compiles to the very code that is running: its file may
have been edited since.
"""

import __future__

import ast
import gc
import inspect
import linecache
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, reduce
from itertools import pairwise, product
from operator import or_
from types import CodeType, FunctionType, ModuleType
from typing import Any

from actkit.fusion.capture.expressions import HOOKS
from actkit.fusion.capture.statements import Function, rewritten
from actkit.fusion.lazy.metadata import Unfused
from actkit.fusion.lazy.profile import SITES
from actkit.support import dynamo
from actkit.support.lock import LOCK

_FUTURE_FLAGS = reduce(or_, (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names))
_FUTURE_FLAGS &= ~inspect.CO_NESTED
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR  # any code may run at a yield


class Clone:
    def __init__(self, code: CodeType, definition: Any) -> None:
        self.code, self.definition = code, definition  # only a fused function's own is kept, for replay.py

    def like(self, function: FunctionType, sites: Any) -> FunctionType:
        """It shares the function's globals, closure and defaults. `sites` is a further keyword's default."""
        clone = FunctionType(self.code, function.__globals__, None, function.__defaults__, function.__closure__)
        clone.__kwdefaults__ = {**(function.__kwdefaults__ or {}), SITES: sites}
        clone.__qualname__ = function.__qualname__
        return clone


_clones: dict[tuple[int, bool], Clone | str] = {}  # by identity: code from two files can be equal


def clone_of(function: FunctionType, hooks: ModuleType, is_outermost: bool) -> Any:
    """The clone, or else the reason why the function must run as it is."""
    if (found := _clones.get(key := (id(function.__code__), is_outermost))) is None:
        with LOCK, _without_collections():
            try:
                code, definition = _compiled_again(function, is_outermost)
                found = Clone(_with_constant(code, hooks), definition if is_outermost else None)
                if is_outermost:
                    dynamo.opaque(found.like(function, None))
            except Unfused as refusal:
                found = str(refusal)
            _clones[key] = found
            weakref.finalize(function.__code__, _clones.pop, key, None)
    return found


@contextmanager
def _without_collections() -> Iterator[None]:
    """The trees have so many nodes that they would start a full collection, and they are freed without one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compiled_again(function: FunctionType, is_outermost: bool) -> tuple[CodeType, Function]:
    code = function.__code__
    if code.co_flags & _SUSPENDS:
        raise Unfused("it is a generator or a coroutine")
    linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
    try:
        for before, definition in _candidates(function):
            if _compiled(before, definition, code).replace(co_flags=code.co_flags) == code:
                clone = rewritten(definition, code, is_outermost)
                if (new := _compiled(before, clone, code)).co_freevars == code.co_freevars:
                    return new, definition
    except (SyntaxError, ValueError, RecursionError, Warning) as error:
        if isinstance(error, RecursionError) or "nested blocks" in str(error):
            raise Unfused("it is nested too deeply to be compiled with hooks") from None
    raise Unfused("its source is not at hand, or has changed since it was compiled")


def _candidates(function: FunctionType) -> Iterator[tuple[list[ast.stmt], Function]]:
    """Definitions that may be the function's, each with its imports: Python compiles calls on imported names apart.

    Parsing a module takes far longer than compiling one function, so the first guess reads only the code's own lines.
    """
    code, variables = function.__code__, function.__globals__
    lines, first = linecache.getlines(code.co_filename, variables), code.co_firstlineno
    own = "".join(lines[first - 1 : max(last or 0 for _, last, _, _ in code.co_positions())])
    with suppress(SyntaxError):
        statements = ast.parse("\n" * (first - 2) + ("if 1:\n" if own[:1].isspace() else "\n" * (first > 1)) + own).body
        imports = _importing(name for name in code.co_names if type(variables.get(name)) is ModuleType)
        yield from (([imports], each) for each in _definitions(statements, code))
    statements, imports = _parsed("".join(lines), code.co_filename, "@pytest_ar" in variables)
    # A notebook compiles each statement alone, where a module has its imports in view.
    yield from product(([imports], []), _definitions(statements, code))


def _importing(names: Iterable[str]) -> ast.stmt:
    return ast.fix_missing_locations(ast.Import([ast.alias(name) for name in ("__main__", *names) if name != "*"]))


@lru_cache(maxsize=12)
def _parsed(text: str, path: str, is_from_pytest: bool) -> tuple[list[ast.stmt], ast.stmt]:
    """A module's statements, and one that imports the names which it imports."""
    module, names = ast.parse(text), []
    if is_from_pytest:  # which compiles a test file with its own code for each `assert`
        sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(module, text.encode(), path)
    waiting: list[ast.AST] = [module]
    for node in waiting:
        if isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
        elif not isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            waiting += ast.iter_child_nodes(node)
    return module.body, _importing(names)


def _definitions(nodes: Any, code: CodeType) -> Iterator[Function]:
    """Those that have the code's name and line. Only lambdas can be several."""
    for node in nodes:
        first = min(getattr(each, "lineno", 0) for each in (node, *getattr(node, "decorator_list", ())))
        if first <= code.co_firstlineno <= (getattr(node, "end_lineno", None) or code.co_firstlineno):
            if isinstance(node, Function) and (getattr(node, "name", "<lambda>"), first) == _place(code):
                yield node
            yield from _definitions(ast.iter_child_nodes(node), code)


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _compiled(before: list[ast.stmt], definition: Function, code: CodeType) -> CodeType:
    """Compile it in scopes like those of the code. The outermost one has its free variables, and is in no name."""
    inner: Any = ast.copy_location(ast.Expr(definition), definition) if type(definition) is ast.Lambda else definition
    names = code.co_qualname.split(".")
    for name, following in [*pairwise(names)][::-1]:
        if name != "<locals>":
            inner = _scope("def _(): pass" if following == "<locals>" else "class _: pass", name, inner)
    outer = _scope(f"def _({', '.join(code.co_freevars)}): global _", "_", inner)
    outer.body[0].names = [names[0]] if names[0] not in code.co_freevars else ["."]
    module = compile(ast.Module([*before, outer], []), code.co_filename, "exec", code.co_flags & _FUTURE_FLAGS, True)
    # A lambda may have others on its line: inside it, with longer names, and in its defaults, which come first.
    alike = [each for each in _codes(module) if _place(each) == _place(code)]
    return min(reversed(alike), key=lambda each: len(each.co_qualname))


def _scope(text: str, name: str, inner: ast.stmt) -> Any:
    scope: Any = ast.parse(text).body[0]
    scope.name, scope.body = name, [*scope.body, inner]
    return scope


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _with_constant(code: CodeType, hooks: ModuleType) -> CodeType:
    """The hooks are a constant of the code, so no global or free variable is added for them."""
    constants = (_with_constant(each, hooks) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_consts=tuple(hooks if type(each) is str and each == HOOKS else each for each in constants))
