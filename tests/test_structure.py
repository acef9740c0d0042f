"""Imports run one way, importing is light, and the shipped coefficients are those of the fitting script."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["support", "ir", "lower", "trace", "autodiff", "schedule", "backends", "call", "interop", "functions"]
LAYERS += ["fusion", "onnx", "image", "sklearn"]
FUSION_LAYERS = ["actkit.fusion.lazy", "actkit.fusion.numpy_ops", "actkit.fusion.capture"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "actkit").rglob("*.py")
}
# These two tables name the modules that serve each other library. Those register themselves when they are loaded.
PLUGGED_IN_BY = {"actkit.support.libraries", "actkit.backends.registry"}


def imports_of(module):
    """By statement, even inside a function; and by name, which is any string that is a module's full name."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Constant) and node.value != "actkit" and module not in PLUGGED_IN_BY:
            found.add(node.value)
    return (found & MODULES.keys()) - {module}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_earlier_ones(layer):
    own = [module for module in MODULES if f"{module}.".startswith(f"actkit.{layer}.")]
    allowed = tuple(f"actkit.{name}." for name in LAYERS[: LAYERS.index(layer) + 1])
    assert own
    assert not [(module, name) for module in own for name in imports_of(module) if not f"{name}.".startswith(allowed)]


@pytest.mark.parametrize("layer", FUSION_LAYERS)
def test_a_folder_of_fusion_imports_none_above_it(layer):
    imported = {name for module in MODULES if module.startswith(layer) for name in imports_of(module)}
    allowed = tuple(FUSION_LAYERS[: FUSION_LAYERS.index(layer) + 1])
    assert imported
    assert not [name for name in imported if name.startswith("actkit.fusion") and not name.startswith(allowed)]


def test_no_modules_import_each_other():
    graph = {module: imports_of(module) for module in MODULES}
    assert "actkit.fusion.running" in graph["actkit.fusion.decorator"]  # which is imported by name
    graphlib.TopologicalSorter(graph).prepare()  # raises if there is a cycle


def test_a_name_that_is_imported_late_is_a_literal_or_comes_from_a_table():
    for module in MODULES.keys() - PLUGGED_IN_BY - {"actkit.support.imports"}:
        for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("late_import", "import_module")):
                assert not isinstance(node.args[0], ast.JoinedStr | ast.BinOp), module


def test_folders_are_small_and_the_tests_mirror_them():
    for top in ("actkit", "tests"):
        for folder in {path.parent for path in (ROOT / top).rglob("*.py")}:
            assert len([path for path in folder.glob("*.py") if path.stem != "__init__"]) <= 16, folder
            assert (ROOT / "actkit" / folder.relative_to(ROOT / top)).is_dir(), folder


def test_a_folder_that_has_a_list_of_modules_leaves_none_out():
    for path in (ROOT / "actkit").glob("*/**/__init__.py"):
        opening, modules = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))), path.parent.glob("[!_]*.py")
        if re.search(r"^\w[\w, /]*   \w", opening, re.MULTILINE):
            assert not {each.stem for each in modules} - set(re.findall(r"\w+", opening)), path


def test_every_module_of_decompositions_is_loaded():
    """One that is not would register nothing, and its operations would silently take their portable forms."""
    importlib.import_module("actkit.lower.pipeline")
    assert not {name for name in MODULES if name.startswith("actkit.lower.math.")} - sys.modules.keys()


def test_a_numpy_user_loads_no_other_array_library():
    script = """
import sys, actkit
late = {"llvmlite", "actkit.lower.pipeline", "actkit.fusion.capture.hooks", "actkit.onnx", "actkit.autodiff"}
late |= {"actkit.image", "sklearn"}
assert not late & set(sys.modules)
actkit.gelu([1.0, 2.0])
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    assert "llvmlite" in loaded
    assert not loaded & {"array_api_compat", "ml_dtypes", "scipy", "torch", "jax", "dask", "cupy", "pandas", "xarray"}


@pytest.mark.slow
def test_the_coefficients_match_their_script():
    spec = importlib.util.spec_from_file_location("fit", ROOT / "ci" / "fit.py")
    spec.loader.exec_module(fit := importlib.util.module_from_spec(spec))
    assert fit.source() == fit.TARGET.read_text()


@pytest.mark.slow
def test_the_demonstration_runs():
    run = subprocess.run([sys.executable, "-m", "actkit"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for backend in ("numpy", "array-api"):
        assert f"{backend:<11}sigmoid     right" in run.stdout
        assert f"{backend:<11}window      right" in run.stdout
    assert "numpy      prepare     right" in run.stdout
