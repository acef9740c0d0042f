"""The compiled function of a formula's ops on numbers alone, which a launch calls once before the loops:

    void scalars(int64 *inputs, int64 *outputs)

The inputs are the counts, as integers, and then the numbers, as Python objects. Each output gets 64 bits.
"""

from actkit.backends.cpu.codegen.access import Accessor, Span, VectorAccess
from actkit.backends.cpu.codegen.builder import DOUBLE, POINTER, Type, Value
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.codegen.vector import Parts, Vectors, element
from actkit.backends.cpu.runtime import abi
from actkit.ir.node import Node
from actkit.ir.program import Program
from actkit.support.imports import late_import


def source(program: Program, counts: int, machine: Machine) -> str:
    """`counts` is how many of the program's inputs are counts."""
    inputs, outputs, writer = Value(POINTER, "%inputs"), Value(POINTER, "%outputs"), abi.ApiWriter()
    vectors = Vectors(writer, machine, lanes=1)

    def load(node: Node) -> Parts:
        word = writer.load_word(inputs, node.index)
        if node.index < counts:
            number = writer.cast("sitofp", word, DOUBLE)
        elif node.type.is_float:
            number = writer.call(DOUBLE, "PyFloat_AsDouble", word)
        else:
            number = writer.cast("trunc", writer.api("PyLong_AsUnsignedLongLongMask", word), Type(element(node.type)))
        return [writer.splat(number, 1)]

    roots = late_import("actkit.lower.pipeline").for_loop(program.outputs, vectors.target_for(program))
    values = dict[Node, Parts]()
    vectors.evaluate(roots, values, load)
    for at, root in enumerate(roots):
        Accessor(vectors, root.type, VectorAccess(1)).store(writer.offset(outputs, 8 * at), Span(0, 1), values[root])
    return str(late_import("actkit.backends.cpu.codegen.outlining").modules(writer, "scalars", [inputs, outputs]))
