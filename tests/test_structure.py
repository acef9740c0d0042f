"""Imports run one way, importing is light, and the shipped coefficients are those of the fitting script."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["graph", "approx", "backends", "call", "functions", "fusion", "onnx"]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_none_above_it(layer):
    paths = list((ROOT / "actkit" / layer).rglob("*.py"))
    ours = {name for path in paths for name in imported_modules(path) if name.partition(".")[0] == "actkit"}
    assert ours
    assert {name.split(".")[1] for name in ours} <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_no_modules_import_each_other_even_inside_functions():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "actkit").rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported_modules(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert "actkit.call.native" in graph["actkit.call.dispatcher"]
    graphlib.TopologicalSorter(graph).prepare()  # raises if there is a cycle


def test_a_numpy_user_loads_no_other_array_library():
    script = """
import sys, actkit
assert not {"llvmlite", "actkit.lower.math", "actkit.fusion.capture.hooks"} & set(sys.modules)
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
