import pytest


@pytest.fixture(scope="module")
def _few_charts():
    """Here every chart is drawn."""
