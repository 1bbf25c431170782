import functools
import gc
import os
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from playwright.sync_api import sync_playwright

from holdback import cli
from tests.support import charts, needs, replay_checks, scheduling, taught, tiny, wordy


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): skip where one is absent; see tests/support/needs.py")
    config.addinivalue_line("markers", "hub_model(*names): skip where the hub does not give one of these models")
    # A full collection walks all that the libraries have imported, so there should be few.
    gc.set_threshold(20_000, 10, 20)


def pytest_collection_modifyitems(items):
    items.sort(key=scheduling.place_of)


def pytest_xdist_make_scheduler(config, log):
    return scheduling.Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_runtest_setup(item):
    programs = [program for marker in item.iter_markers("needs") for program in marker.args]
    if "browser" in item.fixturenames:
        programs.append("chromium")
    for program in programs:
        if reason := needs.why_absent(program):
            if os.environ.get("HOLDBACK_REQUIRE_PROGRAMS"):
                pytest.fail(f"{reason}, and HOLDBACK_REQUIRE_PROGRAMS forbids a skip", pytrace=False)
            pytest.skip(reason)
    for marker in item.iter_markers("hub_model"):
        for model in marker.args:
            needs.hub_model(model)


@pytest.fixture(scope="module", autouse=True)
def _few_charts():
    with mock.patch("holdback.core.charts._svg", charts.words_alone):
        yield


@pytest.fixture(scope="module", autouse=True)
def _few_replay_checks(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name in replay_checks.FOLDERS:
            patch.setattr("holdback.model.opening.check_replay", replay_checks.once_for_each_model)
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """The folder of a tiny checkpoint, by family. Tests that change one must copy it."""

    @functools.cache
    def make(name="llama"):
        return tiny.save(tiny.perturbed(tiny.config_of(name)), tmp_path_factory.mktemp(name))

    return make


@pytest.fixture(scope="session")
def sample_data():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("needs the samples of public data in ../shared/data")
    return path


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Run a holdback command line in this process, from an empty folder."""

    def run(line):
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("HOLDBACK_DEBUG", raising=False)
        monkeypatch.setattr(sys, "argv", ["holdback", *shlex.split(line)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        captured = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=captured.out, err=captured.err)

    return run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def module_cache(monkeypatch, tmp_path):
    """A model's own code is imported from this test's folder, whatever earlier tests imported."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not Path(path, "transformers_modules").exists()])
    forget()
    yield
    forget()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A tiny trained model, its public relative and their data."""
    root = taught.save_family(tmp_path_factory.mktemp("taught"))
    return SimpleNamespace(victim=root / "victim", base=root / "base", data=root / "data.jsonl")


@pytest.fixture(scope="session")
def wordy_family(tmp_path_factory):
    """A tiny base, its fine-tune and their data, with enough words for a text mark."""
    return wordy.save_family(tmp_path_factory.mktemp("wordy"))
