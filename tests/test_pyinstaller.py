"""The hooks name what PyInstaller cannot find by itself. `ci/frozen` builds and runs a whole application."""

import pkgutil
import runpy
import tomllib
from pathlib import Path

import pytest

from tests.interop.common import ROOT, run_python


def hook(name):
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder,) = pkgutil.resolve_name(points["pyinstaller40"]["hook-dirs"])()
    return runpy.run_path(Path(folder, f"hook-{name}.py"))


def test_the_application_runs_on_the_modules_that_the_hook_names(tmp_path):
    for module in ("array_api_strict", "ml_dtypes", "pandas", "threadpoolctl"):
        pytest.importorskip(module)
    program = """
        import runpy, sys

        class Bundle:
            def find_spec(self, name, *_):
                if name.startswith("actkit") and name not in sys.argv[2:]:
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Bundle())
        runpy.run_path(sys.argv[1], run_name="__main__")
    """
    output = run_python(tmp_path, program, ROOT / "ci" / "frozen.py", "--fuses", *hook("actkit")["hiddenimports"])
    assert output.endswith("works.")


def test_the_cuda_headers_are_bundled_where_they_are_read():
    bundled = {Path(folder, Path(source).name) for source, folder in hook("actkit")["datas"]}
    assert bundled >= {Path("actkit/backends/cuda/codegen", name) for name in ("common.cuh", "rows.cuh")}


def test_the_modules_that_array_api_compat_imports_by_name_are_bundled():
    package = Path(pytest.importorskip("array_api_compat").__file__).parent
    paths = [path for name in ("fft", "linalg") for path in package.rglob(f"{name}.py")]
    by_name = {".".join(path.relative_to(package.parent).with_suffix("").parts) for path in paths}
    assert by_name and by_name <= set(hook("array_api_compat")["hiddenimports"])
