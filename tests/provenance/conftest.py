from types import SimpleNamespace

import pytest

import holdback
from holdback.trace.options import SECRET_VARIABLE
from tests.support import suspects, tiny

SECRET = "0123456789abcdef-only-for-tests"


@pytest.fixture(scope="module", autouse=True)
def secret():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SECRET_VARIABLE, SECRET)
        yield SECRET


@pytest.fixture(scope="module")
def copies(trained, secret, tmp_path_factory):
    """Two customers' marked copies of the trained model."""
    root = tmp_path_factory.mktemp("copies")
    results = [
        holdback.mark(trained.victim, customer=name, data=trained.data, out=root / name) for name in ("ann", "bob")
    ]
    return SimpleNamespace(ann=root / "ann" / "model", bob=root / "bob" / "model", result=results[0])


@pytest.fixture
def changed(tmp_path_factory):
    """The folder of a model after a change, which may return another model."""

    def make(source, change):
        network = suspects.load(source)
        return tiny.save(change(network) or network, tmp_path_factory.mktemp("suspect"))

    return make


@pytest.fixture(scope="package")
def text_mark(wordy_family, tmp_path_factory):
    """The folder that `mark --text` wrote."""
    folder = tmp_path_factory.mktemp("text-mark")
    holdback.mark(wordy_family.victim, text=True, data=wordy_family.data, out=folder)
    return folder
