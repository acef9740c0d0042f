"""Find the code that must keep its hooks because of a branch that it may not have taken yet.

In `y = np.log(y) if k else y`, no number of trials shows that the logarithm will never be called. When it is, only
a hook can give it the bits that `np.log` has in the rest of the call (see lazy/inexact.py).
"""

import ast
import builtins
import os
from types import CodeType

import numpy as np

from actkit.fusion.capture.expressions import own_nodes
from actkit.fusion.numpy_ops.table import INEXACT_IDS, SCIPY_NAMES

_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Try, ast.TryStar, ast.Match, ast.ListComp)
_JUMPS = (ast.Return, ast.Break, ast.Continue)
_INEXACT = {name for name, each in vars(np).items() if id(each) in INEXACT_IDS} | ({*SCIPY_NAMES} - {*dir(np)})
_EXACT = {name for owner in (builtins, np, np.ndarray, str, list, dict) for name in dir(owner)} - _INEXACT


def is_installed(code: CodeType) -> bool:
    """Whether it is a library's, and not the user's own."""
    return f"-packages{os.sep}" in code.co_filename


def may_skip_inexact(statements: list[ast.stmt], is_installed: bool) -> bool:
    nodes = [*own_nodes(ast.Module(statements, []))]
    skipped = [each for node in nodes if isinstance(node, _BRANCHES) for each in own_nodes(node)]
    if any(isinstance(node, _JUMPS) for node in skipped):
        skipped = nodes
    return any(_may_be_inexact(node, is_installed) for node in skipped)


def _may_be_inexact(node: ast.AST, is_installed: bool) -> bool:
    """In the user's code, any unknown function may be. In a library, that would keep the hooks on all validation."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name in _INEXACT if is_installed else name not in _EXACT
        case ast.BinOp(op=ast.Pow(), right=exponent) | ast.AugAssign(op=ast.Pow(), value=exponent):
            return not (isinstance(exponent, ast.Constant) and exponent.value in (0.5, 2))
    return isinstance(node, ast.Call) and not is_installed
