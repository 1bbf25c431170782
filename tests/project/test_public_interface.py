"""The functions, the commands and the stub all follow from the options."""

import inspect
import runpy
from pathlib import Path

import pytest
import typer.main

import holdback
from holdback.cli import app
from holdback.commands import COMMANDS

CHECKOUT = Path(__file__).parents[2]


def parameters_of(name):
    found = typer.main.get_command(app)
    for word in COMMANDS[name].words:
        found = found.commands[word]
    return found.params


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_a_keyword_of_the_function(name):
    flags = {each.name for each in parameters_of(name)} - {"json", "quiet"}
    assert flags == set(inspect.signature(getattr(holdback, name)).parameters) - {"progress"}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_starts_with_a_few_flags(name):
    first = [
        each.name for each in parameters_of(name) if each.param_type_name == "option" and each.rich_help_panel is None
    ]
    assert 1 <= len(first) <= 7
    assert set(COMMANDS[name].options.MAIN) <= set(first)


def test_a_mistyped_keyword_is_refused_as_python_would():
    with pytest.raises(TypeError, match=r"plan\(\) got an unexpected keyword argument 'dta'"):
        holdback.plan("model", dta="data.jsonl")
    with pytest.raises(TypeError, match=r"mark\(\) missing a required.* argument: 'out'"):
        holdback.mark("model", customer="acme")


def test_the_stub_is_up_to_date():
    script = runpy.run_path(str(CHECKOUT / "scripts" / "write_stub.py"))
    assert script["STUB"].read_text() == script["stub_text"](), "run scripts/write_stub.py"
