"""What was released keeps working: every name, argument, flag and field in released_interface.json.

Run this file as a script to record additions. It refuses to record a removal.
"""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import typer.main

import holdback
import holdback.data
from holdback.cli import app

RECORD = Path(__file__).with_name("released_interface.json")


def arguments(function):
    """A positional argument's place is part of the promise, and so is a default."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        words = [parameter.name, "" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"]
        yield " ".join(
            filter(None, [*words, "" if parameter.default is parameter.empty else f"= {parameter.default!r}"])
        )


def fields(kind, path=""):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield path + field.name
            yield from fields(hints[field.name], f"{path}{field.name}.")
    for inner in typing.get_args(kind):
        yield from fields(inner, path)


def members(value):
    if isinstance(value, type) and issubclass(value, Exception):
        return [f"a {base.__name__}" for base in value.__mro__[1:-2]]
    if dataclasses.is_dataclass(value):
        return list(fields(value))
    return list(arguments(value)) if callable(value) else []


def interface():
    commands = typer.main.get_command(app).commands
    return {
        **{name: members(getattr(holdback, name)) for name in holdback.__all__},
        **{f"holdback.data.{name}": members(getattr(holdback.data, name)) for name in holdback.data.__all__},
        **{f"holdback {name}": [flag for p in each.params for flag in p.opts] for name, each in commands.items()},
    }


def beyond(these, those):
    lacking = {name: sorted(set(items) - set(those.get(name, ()))) for name, items in these.items()}
    return {name: items for name, items in lacking.items() if items or name not in those}


def test_nothing_released_is_gone():
    assert beyond(json.loads(RECORD.read_text()), interface()) == {}


def test_every_addition_is_recorded():
    assert beyond(interface(), json.loads(RECORD.read_text())) == {}


def test_each_flag_is_an_argument_of_the_function_with_the_same_default():
    for name, command in typer.main.get_command(app).commands.items():
        parameters = inspect.signature(getattr(holdback, name)).parameters
        for flag in inspect.signature(inspect.unwrap(command.callback)).parameters.values():
            if flag.name not in ("json", "quiet", "exit_code") and flag.default is not flag.empty:
                own = parameters[flag.name].default
                assert flag.default in (None, own) or (name == "check" and own is None), (name, flag.name)


if __name__ == "__main__":
    if RECORD.exists():
        test_nothing_released_is_gone()
    lines = [f"{json.dumps(name)}: {json.dumps(items)}" for name, items in interface().items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
