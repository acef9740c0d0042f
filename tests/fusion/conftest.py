import pytest


def pytest_collection_modifyitems(items):
    """Nothing is fused where a RuntimeWarning is an error, as every warning is in these tests."""
    for item in items:
        if item.path.parent.name == "fusion":
            item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning"))
