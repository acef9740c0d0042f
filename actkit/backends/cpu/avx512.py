"""AVX-512's instructions for the parts of a float. They take subnormals and special values at full speed."""

from actkit.approx.tools import at_most, fma, with_sign_of
from actkit.backends.cpu.ir import Writer, shape_of
from actkit.graph.node import Node, apply

_CURRENT_ROUNDING = "i32 4"
# op: (intrinsic, arguments after the operands, arguments after the mask)
INSTRUCTIONS = {
    "scale": ("mask.scalef", [], [_CURRENT_ROUNDING]),
    "exponent": ("mask.getexp", [], [_CURRENT_ROUNDING]),
    "mantissa": ("mask.getmant", ["i32 15"], [_CURRENT_ROUNDING]),
    "root_mantissa": ("mask.getmant", ["i32 13"], [_CURRENT_ROUNDING]),  # over an even power of two, from 1/2 to 2
    "inverse_root": ("rsqrt14", [], []),  # good to 14 bits
}


def instruction(writer: Writer, op: str, *args: str) -> str:
    """Each takes exactly one register, and the float64 steps of a float32 loop fill two."""
    (total, element), (stem, before, after) = shape_of(args[0]), INSTRUCTIONS[op]
    lanes, kind = (16, "ps") if element == "float" else (8, "pd")
    type, pieces = f"<{lanes} x {element}>", []
    for start in range(0, total, lanes):
        wanted = [lane if lane < total else None for lane in range(start, start + lanes)]
        operands = [*(writer.shuffle(arg, wanted) for arg in args), *before, f"{type} poison", f"i{lanes} -1", *after]
        pieces.append(writer.call(type, f"llvm.x86.avx512.{stem}.{kind}.512", *operands))
    return writer.shuffle(writer.join(pieces), range(total))


def sqrt(x: Node) -> Node:
    """Correctly rounded, like the hardware's, which is slower and stalls on subnormals.

    Goldschmidt's iteration brings the root g and h = 1/(2g) to full precision, and the exact residual rounds g.
    """
    m = apply("root_mantissa", x)
    estimate = apply("inverse_root", m)
    g, h = m * estimate, estimate * 0.5
    for _ in range(1 if x.type == "float32" else 2):
        error = fma(-g, h, 0.5)
        g, h = fma(g, error, g), fma(h, error, h)
    root = fma(fma(-g, g, m), h, g)
    exponent = at_most(apply("exponent", x), 4096)  # scaling by infinity would turn the NaN of -inf into a number
    return with_sign_of(x, apply("scale", root, fma(exponent, 0.5, 0.5)))  # it floors the power
