import pytest

from holdback.guarding.secret_files import VARIABLES


@pytest.fixture(autouse=True)
def _no_secrets_in_the_environment(monkeypatch):
    for variable in (*VARIABLES.values(), "HOLDBACK_API_KEY"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def keys(tmp_path):
    return tmp_path / "keys.toml"
