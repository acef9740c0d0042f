"""actkit imports most of its modules by name, when they are first needed, so PyInstaller cannot see them."""

from pathlib import Path

_package = Path(__file__).parents[1]
_modules = [path.relative_to(_package.parent).with_suffix("").parts for path in _package.rglob("*.py")]

hiddenimports = [
    ".".join(parts).removesuffix(".__init__") for parts in _modules if parts[1] not in ("_pyinstaller", "__main__")
]
datas = [(str(path), str(path.parent.relative_to(_package.parent))) for path in _package.rglob("*.cuh")]
# actkit uses these only on their own arrays. An application that has those imports them itself.
excludedimports = ["cupy", "dask", "jax", "sklearn", "torch"]
