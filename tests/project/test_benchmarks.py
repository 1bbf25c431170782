"""Each benchmark imports and parses its arguments, and the manual names only those that exist."""

import re
import runpy
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
SCRIPTS = {path.stem: path.read_text() for path in sorted(CHECKOUT.glob("benchmarks/*.py"))}

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")


def parts_of(name):
    listed = re.search(r"run_part\(__doc__, (.*)\)", SCRIPTS[name])
    return listed[1].split(", ") if listed else []


@pytest.mark.parametrize("name", [name for name, source in SCRIPTS.items() if '__name__ == "__main__"' in source])
def test_a_benchmark_and_each_of_its_parts_show_their_help(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(CHECKOUT)
    for words in [[], *([part] for part in parts_of(name))]:
        monkeypatch.setattr(sys, "argv", [name, *words, "--help"])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module(f"benchmarks.{name}", run_name="__main__")
        assert (stop.value.code, capsys.readouterr().out[:6]) == (0, "usage:")


def test_the_manual_names_benchmarks_that_exist():
    text = "".join(page.read_text() for page in CHECKOUT.glob("docs/*.md"))
    named = re.findall(r"\bbenchmarks\.([a-z_]+) ?([a-z_]*)", text)
    assert named
    for name, part in named:
        assert name in SCRIPTS
        assert not parts_of(name) or part in parts_of(name), (name, part)
