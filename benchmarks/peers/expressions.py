"""Turns a formula, given as text, into the form that each peer runs best."""

import ast
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}
OPERATORS |= {ast.Gt: "greater", ast.GtE: "greater_equal"}
INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "greater": ">", "greater_equal": ">="}
ONNX_NAMES = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg"}
ONNX_NAMES |= {"maximum": "Max", "minimum": "Min", "isnan": "IsNaN", "isinf": "IsInf"}


class Call(NamedTuple):
    """A node of a formula. Each argument is a call, a variable's name or a literal."""

    name: str
    arguments: list
    keywords: dict


def parse(text):
    def visit(node):
        match node:
            case ast.Name(name):
                return name
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return Call(OPERATORS[type(operator)], [visit(left), visit(right)], {})
            case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.Constant):
                return Call("negative", [visit(operand)], {})
            case ast.Call(ast.Name(name), arguments, keywords):
                options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
                return Call(name, [visit(argument) for argument in arguments], options)
        return ast.literal_eval(node)

    return visit(ast.parse(text, mode="eval").body)


def variables_of(text):
    """The names in a formula, those of its functions among them."""
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


def as_function(text, variables, namespace):
    """The formula as it stands, with a temporary for every operation."""
    # Given a library's own `__name__`, the function would pass for a part of that library. actkit would then trace it
    # on every call, and torch.compile would look for each name in that one module.
    scope = {name: value for name, value in namespace.items() if not name.startswith("__")}
    return eval(f"lambda {', '.join(variables)}: {text}", scope)


def in_steps(text, arrays, out, namespace, constant, scratch):
    """A call that runs the formula one function at a time through `out=`, and so allocates nothing."""
    scope, lines = {}, []

    def bind(value):
        scope[name := f"v{len(scope)}"] = value
        return name

    def emit(call, target):
        targets = itertools.chain([target], (bind(scratch()) for _ in itertools.count()))
        operands = [
            emit(a, next(targets)) if isinstance(a, Call) else bind(arrays[a] if isinstance(a, str) else constant(a))
            for a in call.arguments
        ]
        operands += [f"{key}={value!r}" for key, value in call.keywords.items()]
        lines.append(f"{bind(namespace[call.name])}({', '.join(operands)}, out={target})")
        return target

    result = emit(parse(text), bind(out))
    exec(f"def call(): {'; '.join(lines)}; return {result}", scope)
    return scope["call"]


def with_typed_constants(text, dtype):
    """The formula and its numbers as variables: numexpr and numba would widen float32 on meeting a literal."""
    constants = {}

    def visit(node):
        match node:
            case str():
                return node
            case Call("clip", [x, low, high]):
                return f"minimum(maximum({visit(x)}, {visit(low)}), {visit(high)})"
            case Call("negative", [x]):
                return f"(-{visit(x)})"
            case Call(name, [left, right]) if name in INFIX:
                return f"({visit(left)} {INFIX[name]} {visit(right)})"
            case Call(name, arguments):
                return f"{name}({', '.join(map(visit, arguments))})"
        constants[name := f"c{len(constants)}"] = dtype.type(node)
        return name

    return visit(parse(text)), constants


@functools.cache
def as_loop(text, variables, dtype):
    """A Python loop over 1-D arrays for numba to compile. The last argument receives the result."""
    body, constants = with_typed_constants(text, dtype)
    loads = "".join(f"{name} = {name}_[i]; " for name in variables)
    scope = vars(np) | constants | {"erf": math.erf, "__name__": __name__}
    arguments = ", ".join(f"{name}_" for name in variables)
    exec(f"def loop({arguments}, out):\n for i in prange(out.size): {loads}out[i] = {body}", scope)
    return scope["loop"]


def as_onnx(text, arrays, dtype, constants, opset=23):
    """A serialised model. Names in capitals are ONNX's own operators, and a list is a tensor of indices."""
    from onnx import helper, numpy_helper

    nodes, tensors = [], [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]

    def visit(node):
        match node:
            case str():
                return node
            case Call("log1p", [x]):
                return visit(Call("log", [Call("add", [x, 1], {})], {}))
            case Call("expm1", [x]):
                return visit(Call("subtract", [Call("exp", [x], {}), 1], {}))
            case Call(name, arguments, keywords):
                inputs = [visit(argument) for argument in arguments]
                operator = ONNX_NAMES.get(name, name[0].upper() + name[1:])
                nodes.append(helper.make_node(operator, inputs, [f"n{len(nodes)}"], **keywords))
                return nodes[-1].output[0]
        value = np.array(node, np.int64 if isinstance(node, list) else dtype)
        tensors.append(numpy_helper.from_array(value, f"c{len(tensors)}"))
        return tensors[-1].name

    output = helper.make_empty_tensor_value_info(visit(parse(text)))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    graph = helper.make_graph(nodes, "formula", inputs, [output], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11).SerializeToString()
