"""The folders of fusion/ are layers."""

import pytest

from tests.test_structure import MODULES, imports_of

LAYERS = ["actkit.fusion.lazy", "actkit.fusion.numpy_ops", "actkit.fusion.capture"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_none_above_it(layer):
    imported = {name for module in MODULES if module.startswith(layer) for name in imports_of(module)}
    allowed = tuple(LAYERS[: LAYERS.index(layer) + 1])
    assert imported
    assert not [name for name in imported if name.startswith("actkit.fusion") and not name.startswith(allowed)]
