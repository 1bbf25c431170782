"""The public interface is what the manual shows, so its Python examples run here, on tiny models.

tests/verify/test_plug_ins.py also uses the attack and the defence that the manual defines.
"""

import functools
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from starlette.applications import Starlette

import holdback
from tests.deployment.deployed import ACME, served

CHECKOUT = Path(__file__).parents[2]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), start=1)
}
SERVER = "https://models.example.com"
# What makes a function quick, and changes nothing else.
SHORTENED = {"plan": {"samples": 2, "seeds": 1, "fit_tokens": 0, "distil_tokens": 0}, "check": {"scoring_rows": 8}}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, small_example, trained, monkeypatch, tmp_path):
    code = EXAMPLES[name]
    shutil.copytree("examples/adapter", "adapter")
    shutil.copy("examples/data.jsonl", "data.jsonl")
    Path("export.csv").write_text("id,body\n1,Ann sees the goat.\n")
    for function, keywords in SHORTENED.items():
        monkeypatch.setattr(holdback, function, functools.partial(getattr(holdback, function), **keywords))
    if SERVER in code:
        holdback.split(trained.victim, private="0", no_base=True, accept_leak=True, out="halves")

    with served(tmp_path / "halves") if SERVER in code else nullcontext("") as url:
        exec(code.replace(SERVER, url).replace('"..."', repr(ACME)), {"holdback": holdback, "app": Starlette()})


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in CHECKOUT.glob("docs/*.md"))
    assert [name for name in holdback.__all__ if name[0] != "_" and not re.search(rf"\b{name}\b", manual)] == []
