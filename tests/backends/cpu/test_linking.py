"""The runtime's generated code has no address in it, so it is the same in every process."""

from tests.interop.common import run_python

PRINT_IR = """
import llvmlite.binding as llvm
from actkit.backends.cpu.runtime import float_register, interpreter, job

parse, texts = llvm.parse_assembly, []
llvm.parse_assembly = lambda text, context: texts.append(text) or parse(text, context)
interpreter.replay(), job.runner(), float_register.control()
print(*texts)
"""


def test_the_c_api_is_linked_by_name(tmp_path):
    ir = run_python(tmp_path, PRINT_IR, ACTKIT_CACHE="off")
    assert "@Py_DecRef" in ir and "@_Py_NotImplementedStruct" in ir and "inttoptr" not in ir
