"""Compile a function again from its source, with the hooks in it.

The whole top-level statement is compiled, which keeps closures, `super()` and private names as they were. The source
is trusted only if, unchanged, it compiles to the very code that is running: its file may have been edited since.
"""

import __future__

import ast
import inspect
import linecache
import pickle
import weakref
from collections.abc import Iterator
from functools import lru_cache, reduce
from operator import or_
from types import CodeType, FunctionType, ModuleType

from actkit.fusion.capture.rewriting import HOOKS, Function, rewrite
from actkit.support.lock import LOCK

_FUTURE_FLAGS = reduce(or_, (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names))
_FUTURE_FLAGS &= ~inspect.CO_NESTED
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR  # any code may run at a yield

_rewritten: dict[int, CodeType | None] = {}  # by identity: code from two files can be equal


def rewritten(function: FunctionType, hooks: ModuleType) -> FunctionType | None:
    """The function with hooks, sharing its globals, closure and defaults. None if it must run as it is."""
    code = function.__code__
    if id(code) not in _rewritten:
        with LOCK:
            found = None if code.co_flags & _SUSPENDS else _compiled_again(code, function)
            _rewritten[id(code)] = found and _with_constant(found, hooks)
            weakref.finalize(code, _rewritten.pop, id(code), None)
    if (new := _rewritten[id(code)]) is None:
        return None
    hooked = FunctionType(new, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    hooked.__kwdefaults__, hooked.__qualname__ = function.__kwdefaults__, function.__qualname__
    return hooked


@lru_cache(maxsize=8)
def _parsed(text: str) -> tuple[list[ast.stmt], ast.stmt]:
    """A module's statements, and one that imports the names which it imports: Python compiles calls on those apart."""
    module, names = ast.parse(text), ["__main__"]
    waiting: list[ast.AST] = [module]
    for node in waiting:
        if isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
        elif not isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            waiting += ast.iter_child_nodes(node)
    return module.body, ast.parse(f"import {', '.join(name for name in names if name != '*')}").body[0]


def _compiled_again(code: CodeType, function: FunctionType) -> CodeType | None:
    def twins(*statements: ast.stmt) -> list[CodeType]:
        """The compiled functions that have this one's name and line. Only lambdas can be several."""
        module = compile(ast.Module([*statements], []), code.co_filename, "exec", code.co_flags & _FUTURE_FLAGS, True)
        return [each for each in _codes(module) if (each.co_name, each.co_firstlineno) == (code.co_name, line)]

    line = code.co_firstlineno
    try:
        statements, imports = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
        for statement in (each for each in statements if _first_line(each) <= line <= (each.end_lineno or line)):
            # A notebook compiles each statement alone, where a module has its imports in view.
            for before in ([imports], []):
                if code not in (originals := twins(*before, statement)):
                    continue
                for at in range(len(_definitions(statement, code))):
                    changed = pickle.loads(pickle.dumps(statement))  # several times quicker than deepcopy
                    rewrite(_definitions(changed, code)[at], code.co_qualname)
                    new = twins(*before, changed)[originals.index(code)]
                    if HOOKS in new.co_consts and new.co_freevars == code.co_freevars:
                        return new
    except (SyntaxError, ValueError, RecursionError, Warning):
        pass
    return None


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _definitions(statement: ast.stmt, code: CodeType) -> list[Function]:
    functions = [node for node in ast.walk(statement) if isinstance(node, Function)]
    place = code.co_name, code.co_firstlineno
    return [node for node in functions if (getattr(node, "name", "<lambda>"), _first_line(node)) == place]


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _with_constant(code: CodeType, hooks: ModuleType) -> CodeType:
    """The hooks are a constant of the code, so no global or free variable is added for them."""
    constants = (_with_constant(each, hooks) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_consts=tuple(hooks if type(each) is str and each == HOOKS else each for each in constants))
