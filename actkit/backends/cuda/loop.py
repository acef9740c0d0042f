"""Print a loop around `formula` as the parts of a `cupy.ElementwiseKernel`.

Arrays arrive as addresses, and the loop does its own indexing. So one kernel serves every shape and number of axes
that come down to the same loop, and CuPy's `i` counts threads, not elements.
"""

from typing import NamedTuple

from actkit.backends.cuda.formula import C_TYPES, block, function, parameter_type
from actkit.backends.cuda.plan import WIDE_BYTES, Access, ThreadLoop
from actkit.graph.program import Program

_HELPERS = f"""\
template <class T, int N>
struct alignas(sizeof(T) * N < {WIDE_BYTES} ? sizeof(T) * N : {WIDE_BYTES}) Lanes {{ T at[N]; }};
template <class T> __device__ __forceinline__ void copy_bytes(void* to, const void* from) {{
  for (int byte = 0; byte < sizeof(T); ++byte) ((char*)to)[byte] = ((const char*)from)[byte];
}}
"""


class Source(NamedTuple):
    parameters: str
    preamble: str
    operation: str


class _Operand(NamedTuple):
    name: str
    type: str
    access: Access
    ndim: int

    @property
    def c_type(self) -> str:
        return C_TYPES[self.type]

    def address(self, element: str) -> str:
        """Of the element of that number, whose coordinates are c0, c1 and so on."""
        if self.access is Access.DENSE:
            return f"(({self.c_type}*){self.name} + {element})"
        offset = " + ".join(f"c{axis} * {self.name}_stride{axis}" for axis in range(self.ndim))
        pointee = "char" if self.access is Access.UNALIGNED else self.c_type
        return f"({pointee}*)({self.name} + ({offset}))"

    def load(self, variable: str, element: str) -> str:
        if self.access is Access.UNALIGNED:
            return f"copy_bytes<{self.c_type}>(&{variable}, {self.address(element)});"
        value = self.name if self.access is Access.VALUE else f"*{self.address(element)}"
        return f"{variable} = {value};"

    def store(self, variable: str, element: str) -> str:
        if self.access is Access.UNALIGNED:
            return f"copy_bytes<{self.c_type}>({self.address(element)}, &{variable});"
        return f"*{self.address(element)} = {variable};"


def source(program: Program, loop: ThreadLoop) -> Source:
    nodes, split = [*program.inputs, *program.outputs], len(program.inputs)
    names = [f"in{at}" if at < split else f"out{at - split}" for at in range(len(nodes))]
    operands = [_Operand(name, node.type, access, loop.ndim) for name, node, access in zip(names, nodes, loop.accesses)]
    inputs, outputs = operands[:split], operands[split:]

    parameters = [f"{parameter_type(o.type) if o.access is Access.VALUE else 'int64'} {o.name}" for o in operands]
    geometry = ["count", *(f"length{axis}" for axis in range(1, loop.ndim))]
    geometry += [f"{o.name}_stride{axis}" for o in operands if o.access.has_strides for axis in range(loop.ndim)]
    parameters += [f"{loop.index_type} {name}" for name in geometry]

    if loop.lanes == 1:
        lines = ["const Index element = i;", *_one_element(inputs, outputs, loop)]
    else:
        lines = [
            f"const Index first = i * {loop.lanes};",
            *block(f"if (count - first >= {loop.lanes})", _all_lanes(inputs, outputs, loop)),
            *block("else", ["#pragma unroll 1", *_tail(inputs, outputs, loop)]),
        ]
    preamble = f"{function(program)}typedef {C_TYPES[loop.index_type]} Index;\n{_HELPERS}"
    return Source(", ".join(parameters), preamble, "\n".join(lines))


def _coordinates(element: str, loop: ThreadLoop) -> list[str]:
    if not any(access.has_strides for access in loop.accesses):
        return []
    unsigned = C_TYPES[f"u{loop.index_type}"]  # whose division is cheaper
    lines = [f"Index c{loop.ndim - 1} = {element};"]
    for axis in reversed(range(1, loop.ndim)):
        lines += [f"Index c{axis - 1} = ({unsigned})c{axis} / length{axis};", f"c{axis} -= c{axis - 1} * length{axis};"]
    return lines


def _one_element(inputs: list[_Operand], outputs: list[_Operand], loop: ThreadLoop) -> list[str]:
    return [
        *_coordinates("element", loop),
        *(f"{o.c_type} {o.name}_value;" for o in inputs + outputs),
        *(o.load(f"{o.name}_value", "element") for o in inputs),
        f"formula({', '.join(f'{o.name}_value' for o in inputs + outputs)});",
        *(o.store(f"{o.name}_value", "element") for o in outputs),
    ]


def _tail(inputs: list[_Operand], outputs: list[_Operand], loop: ThreadLoop) -> list[str]:
    return block("for (Index element = first; element < count; ++element)", _one_element(inputs, outputs, loop))


def _all_lanes(inputs: list[_Operand], outputs: list[_Operand], loop: ThreadLoop) -> list[str]:
    """Each element is read before it is written, and by the same thread, so an output may be an input."""
    before = _coordinates("first", loop)
    loads, arguments, stores, after = (list[str]() for _ in range(4))
    for o in inputs + outputs:
        lanes, value = f"Lanes<{o.c_type}, {loop.lanes}>", f"{o.name}_value"
        if o.access.is_wide:
            before.append(f"{lanes}* const {o.name}_lanes = ({lanes}*){o.address('first')};")
            before.append(f"{lanes} {value}{f' = *{o.name}_lanes' if o in inputs else ''};")
            arguments.append(f"{value}.at[lane]")
            after += [f"*{o.name}_lanes = {value};"] * (o in outputs)
            continue
        before.append(f"{o.c_type} {value};")
        arguments.append(value)
        if o in outputs:
            stores.append(o.store(value, "first + lane"))
        else:
            (before if o.access in (Access.VALUE, Access.REPEATED) else loads).append(o.load(value, "first + lane"))
    body = [*loads, f"formula({', '.join(arguments)});", *stores, *([_advance(loop)] if loads or stores else [])]
    return [*before, "#pragma unroll", *block(f"for (int lane = 0; lane < {loop.lanes}; ++lane)", body), *after]


def _advance(loop: ThreadLoop) -> str:
    """Step the coordinates to the next element."""
    if not loop.straddles:
        return f"++c{loop.ndim - 1};"
    step = "++c0;"
    for axis in range(1, loop.ndim):
        step = f"if (++c{axis} == length{axis}) {{ c{axis} = 0; {step} }}"
    return step
