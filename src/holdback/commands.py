"""From a command's options and its body to the public function that takes each option as a keyword."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from holdback.core.options import Layers, Option, Options, PathLike
from holdback.core.progress import Progress
from holdback.core.run import Run
from holdback.old_passes import withdraw_old_passes

Returned = TypeVar("Returned")
Folder = Literal["optional", "required", "none"]

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True, kw_only=True)
class Command:
    group: str
    """Its heading in `holdback --help`."""
    options: type[Options]
    body: Callable[[Any, Run], Any]
    """Its name and docstring are the command's."""
    folder: Folder
    """Whether it takes a run folder as `out`. A server has none."""
    gives_verdict: bool
    read_file: Callable[[Mapping[str, Any]], dict[str, Any]] | None
    """Adds the flags of a file to those that were given."""

    @property
    def name(self) -> str:
        return self.body.__name__

    @property
    def words(self) -> list[str]:
        """On the command line, `customer_add` is `customer add`."""
        return self.name.split("_")

    @property
    def help(self) -> str:
        return inspect.getdoc(self.body) or ""

    def call(self, flags: Mapping[str, Any], *, progress: bool) -> Any:
        if self.gives_verdict:
            withdraw_old_passes(self.name, flags)
        if self.read_file:
            flags = self.read_file(flags)
        options = self.options.of(flags)
        out = None if flags.get("out") is None else Path(flags["out"]).expanduser()
        return self.body(options, Run(out, Progress(shown=progress)))

    def signature(self) -> inspect.Signature:
        options = sorted(self.options.offered().values(), key=lambda each: not each.positional)
        parameters = [self._parameter(each) for each in options]
        if self.folder == "required":
            parameters.append(inspect.Parameter("out", _KEYWORD, annotation=PathLike))
        elif self.folder == "optional":
            parameters.append(inspect.Parameter("out", _KEYWORD, default=None, annotation=PathLike | None))
        parameters.append(inspect.Parameter("progress", _KEYWORD, default=False, annotation=bool))
        return inspect.Signature(parameters, return_annotation=self.body.__annotations__["return"])

    def _parameter(self, option: Option) -> inspect.Parameter:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if option.positional else _KEYWORD
        default = _NO_DEFAULT if option.default is MISSING else option.default
        if self.read_file:
            # None leaves the option to the file, and then to its default.
            default = None
        accepted = _accepted_type(option)
        if default is None or option.repeatable:
            accepted = accepted | None
        return inspect.Parameter(option.name, kind, default=default, annotation=accepted)


def _accepted_type(option: Option) -> Any:
    one: Any
    if option.takes == "PATH":
        one = PathLike
    elif option.takes == "LAYERS":
        one = Layers
    else:
        one = next(iter(typing.get_args(option.type)), option.type)
    if option.bare:
        one |= bool
    return one | Sequence[one] if option.repeatable else one


COMMANDS: dict[str, Command] = {}
"""In the order of `api.py`, which is that of `holdback --help`."""


def command(
    group: str,
    options: type[Options],
    *,
    folder: Folder = "optional",
    gives_verdict: bool = False,
    read_file: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None,
) -> Callable[[Callable[[Any, Run], Returned]], Callable[..., Returned]]:
    """Turns `body(options, run)` into the public function, and lists it for the command line."""

    def derive(body: Callable[[Any, Run], Returned]) -> Callable[..., Returned]:
        declaration = Command(
            group=group, options=options, body=body, folder=folder, gives_verdict=gives_verdict, read_file=read_file
        )
        COMMANDS[declaration.name] = declaration
        signature = declaration.signature()

        def function(*arguments: Any, **keywords: Any) -> Returned:
            try:
                flags = signature.bind(*arguments, **keywords).arguments
            except TypeError as error:
                if gives_verdict:
                    withdraw_old_passes(declaration.name, keywords)
                raise TypeError(f"{declaration.name}() {error}") from None
            result: Returned = declaration.call(flags, progress=flags.pop("progress", False))
            return result

        function.__name__ = function.__qualname__ = declaration.name
        function.__module__ = body.__module__
        function.__doc__ = (
            f"{declaration.help}\n\n"
            f"Each argument is the flag of the same name in `holdback {' '.join(declaration.words)} --help`.\n"
            "Raises `InputError` for what cannot be used, and `RunError` for a run that fails."
        )
        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    return derive
