"""Find the code that must keep its hooks because of a branch that it may not have taken yet.

In `y = np.log(y) if k else y`, no number of trials shows that the logarithm will never be called. When it is, only
a hook can give it the bits that `np.log` has in the rest of the call (see lazy/inexact.py).
"""

import ast
import builtins
import os
from types import CodeType

import numpy as np

from actkit.fusion.capture.expressions import COMPREHENSIONS, own_nodes
from actkit.fusion.numpy_ops.table import INEXACT_IDS, SCIPY_NAMES

_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Try, ast.TryStar, ast.Match, *COMPREHENSIONS)
_JUMPS = (ast.Return, ast.Break, ast.Continue)
_INEXACT = {name for name, each in vars(np).items() if id(each) in INEXACT_IDS} | ({*SCIPY_NAMES} - {*dir(np)})
_BUILT_INS, _IN_NUMPY = {*dir(builtins)} - _INEXACT, {*dir(np)} - _INEXACT
_METHODS = {name for owner in (np.ndarray, str, list, dict) for name in dir(owner)}


def is_installed(code: CodeType) -> bool:
    """Whether it is a library's, and not the user's own."""
    return f"-packages{os.sep}" in code.co_filename


def may_skip_inexact(statements: list[ast.stmt], code: CodeType) -> bool:
    """`code` is that of the function which holds these statements."""
    nodes, is_library = [*own_nodes(ast.Module(statements, []))], is_installed(code)
    skipped = [each for node in nodes if isinstance(node, _BRANCHES) for each in own_nodes(node)]
    if any(isinstance(node, _JUMPS) for node in skipped):
        skipped = nodes
    elif not is_library:
        skipped += [node for node in nodes if isinstance(node, ast.Call) and _may_vary(node.func, code)]
    return any(_may_be_inexact(node, is_library) for node in skipped)


def _may_vary(callee: ast.expr, code: CodeType) -> bool:
    """A call of `curves[k]` or `self.curve` is a branch too. Only a global name is taken to mean one function."""
    while isinstance(callee, ast.Attribute):
        callee = callee.value
    return not isinstance(callee, ast.Name) or callee.id in code.co_varnames + code.co_cellvars + code.co_freevars


def _may_be_inexact(node: ast.AST, is_library: bool) -> bool:
    """In the user's code, any unknown function may be. In a library, that would keep the hooks on all validation."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if is_library:
            return name in _INEXACT
        case ast.Call(ast.Name(name)):
            return name not in _BUILT_INS
        case ast.Call(ast.Attribute(ast.Name("np" | "numpy" | "cp" | "xp" | "math" as module), name)):
            return module != "math" and name not in _IN_NUMPY
        case ast.Call(ast.Attribute(owner, name)):
            return name not in _METHODS or (isinstance(owner, ast.Name) and owner.id == "self")
        case ast.BinOp(op=ast.Pow(), right=exponent) | ast.AugAssign(op=ast.Pow(), value=exponent):
            return not (isinstance(exponent, ast.Constant) and exponent.value in (0.5, 2))
    return isinstance(node, ast.Call) and not is_library
