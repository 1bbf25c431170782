"""The `holdback` command. Each subcommand is the public function of its name, with a flag for each of its options."""

import argparse
import contextlib
import difflib
import errno
import functools
import inspect
import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import MISSING
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from holdback.commands import COMMANDS, Command
from holdback.core.cache import digest
from holdback.core.codec import to_json
from holdback.core.errors import HoldbackError, InputError, RunError, first_line
from holdback.core.option_groups import OutputOptions
from holdback.core.options import Option, flag
from holdback.core.results import EXIT_CODES, RESULT_FILE
from holdback.core.run import REPORT_FILE, is_main_process
from holdback.core.words import printable
from holdback.customers.report import print_customers
from holdback.decide.release.result import SIGN_OFF_FILE, ReleaseResult
from holdback.old_passes import withdraw_old_passes
from holdback.reports import ReportOptions, print_summary, write_report
from holdback.version import __version__

_INTERRUPTED = 130
_MORE = "More options"
_LAST_PANELS = ("Data", "Server", "Training", "Benchmarks", "Network", "Model", "Output")
_RUNS = Path("holdback-runs")
_MEMORY_FLAGS = ("micro_batch_tokens", "recompute")
"""They do not change a result, so a run may resume with others."""


def main() -> NoReturn:
    # Huge pages for large tensors. Without them, faulting in a batch of logits takes longer than computing it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A summary has symbols, such as ε, that a pipe's encoding may lack.
        sys.stdout.reconfigure(errors="replace")
    try:
        code = app(sys.argv[1:] or ["--help"], prog_name="holdback", standalone_mode=False)
    except Exception as error:  # Python's own exit code for a crash is 1, which here means "leaks".
        _withdraw_old_passes(sys.argv[1:])
        if os.environ.get("HOLDBACK_DEBUG"):
            raise
        explained = _explain(error)
        print(f"holdback: error: {printable(str(explained))}", file=sys.stderr)
        code = explained.exit_code
    sys.exit(code or 0)


def _withdraw_old_passes(words: list[str]) -> None:
    """A command line with a mistake never reaches its function, but may still say where its outputs are."""
    command = COMMANDS.get(_nearest(words[0], COMMANDS)) if words else None
    if command is None or not command.gives_verdict:
        return
    # The mistake may be in the very flag that names an output.
    known = [*command.options.offered(), *OutputOptions.offered()]
    meant = []
    for word in words[1:]:
        name, equals, value = word.partition("=")
        if word.startswith("-"):
            name = flag(_nearest(name.lstrip("-").replace("-", "_"), known))
        meant.append(name + equals + value)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("--out", "--junit", "--sarif", "--config", "--plan"):
        parser.add_argument(name, nargs="?")
    parser.add_argument("--verified", nargs="?", action="append")
    # The error that ended the run is the one to report.
    with contextlib.suppress(argparse.ArgumentError, HoldbackError, OSError, ValueError):
        withdraw_old_passes(command.name, vars(parser.parse_known_args(meant)[0]))


def _nearest(name: str, known: Iterable[str]) -> str:
    """The known name that was probably meant, or `name` if none is like it."""
    close = difflib.get_close_matches(name, known, 1)
    return close[0] if close else name


def _explain(error: Exception) -> HoldbackError:
    if isinstance(error, HoldbackError):
        return error
    if hasattr(error, "format_message"):
        return InputError(error.format_message(), "See --help.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError("The disk is full", "Free some space and run the same command again.")
    if isinstance(error, OSError) and error.filename:
        return InputError(f"Cannot use {error.filename} ({error.strerror})", "Check the path and its permissions.")
    # torch has no type for running out of the processor's memory.
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "allocate memory")):
        return RunError("Memory ran out", "Try a lower --max-tokens, --dtype bfloat16 or, with plan, --stream.")
    return RunError(
        f"The run failed with {type(error).__name__}: {first_line(error)}",
        "Set HOLDBACK_DEBUG=1 and run it again to see where.",
    )


def _run_job(command: Command, given: dict[str, Any]) -> None:
    """Print the result, and exit as its verdict says."""
    flags = given
    if command.read_file:
        given = {name: value for name, value in given.items() if value is not None}
        if "out" not in given:
            # The file may be broken, or name another model than it did.
            folders = list(_RUNS.glob(f"{command.name}-*-{_digest_of(command, given)}"))
            withdraw_old_passes(command.name, {**given, "out": folders})
        # The file may name the model and the run folder, so it is read before the folder is chosen.
        flags = command.read_file(given)
    output = OutputOptions.of(flags)
    out = Path(output.out or _RUNS / f"{command.name}-{_subject(command, flags)}-{_digest_of(command, given)}")
    try:
        # Libraries and a model's own code may print, and stdout is for the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = command.call({**given, "out": out}, progress=not output.quiet)
    except KeyboardInterrupt:
        print(printable(f"holdback: stopped. Run the same command again to resume in {out}."), file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    if not is_main_process():
        return
    if output.json:
        sys.stdout.write(to_json(result))
    else:
        print_summary(result)
        print(printable(f"Wrote {out / RESULT_FILE} and {out / REPORT_FILE}"))
    if isinstance(result, ReleaseResult):
        if result.passes and not output.json:
            print(printable(f"Print and sign {out / SIGN_OFF_FILE}"))
        raise typer.Exit(result.exit_code)
    if verdict := getattr(result, "verdict", None):
        raise typer.Exit(EXIT_CODES[verdict])


def _subject(command: Command, flags: dict[str, Any]) -> str:
    first = next(each.name for each in command.options.offered().values() if each.positional)
    return re.sub(r"[^\w.-]+", "-", Path(flags.get(first, "")).name)[:60]


def _digest_of(command: Command, given: dict[str, Any]) -> str:
    """The same command line gets the same folder, whatever its file holds, so that it resumes. Another gets its own."""
    options = command.options.offered()
    deciding = {
        name: value
        for name, value in sorted(given.items())
        if name in options and options[name].stored and name not in _MEMORY_FLAGS and value != options[name].default
    }
    if given.get("config"):
        deciding["config"] = str(Path(given["config"]))
    return digest(deciding)[:6]


def _run_report(flags: dict[str, Any]) -> None:
    options = ReportOptions.of(flags)
    decision = write_report(options)
    if options.json:
        sys.stdout.write(to_json(decision))
    else:
        for line in decision.release or [each.reason for each in decision.deployments]:
            print(printable(line))
        print(printable(f"Wrote {decision.page}"))
    if options.exit_code:
        raise typer.Exit(decision.exit_code)


def _run_customer(command: Command, flags: dict[str, Any]) -> None:
    """A new key is alone on stdout, for a script to take."""
    result = command.call(flags, progress=True)
    if isinstance(result, str):
        print(result)
    elif result is not None:
        print_customers(result, flags.get("days"))


class _SwitchForHelp:
    """Typer would show `--help` as if it took a value."""

    def get_help_option(self, context: Any) -> Any:
        if option := super().get_help_option(context):  # type: ignore[misc]
            option.metavar = ""
        return option


class _Group(_SwitchForHelp, TyperGroup):
    pass


class _Subcommand(_SwitchForHelp, TyperCommand):
    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        """Typer has no flag whose value may be left out, so such a flag is given an empty one."""
        command = COMMANDS.get(self.name or "")
        bare = [flag(each.name) for each in command.options.offered().values() if each.bare] if command else []
        filled = list(words)
        for place, (word, following) in enumerate(itertools.pairwise([*words, "--"])):
            if word in bare and following.startswith("-"):
                filled[place] = f"{word}="
        return super().parse_args(context, filled)


app = typer.Typer(cls=_Group, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
_customer_app = typer.Typer(cls=_Group, help="Keep the file of customers: their keys, quotas and usage.")
app.add_typer(_customer_app, name="customer", rich_help_panel="Protect")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"holdback {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", metavar="", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Find out what can be copied from your language model, and what to keep private.

    Exit codes: 0 done, 1 a leak was found, 2 bad input, 3 inconclusive or failed.
    """


def _add(
    parent: typer.Typer,
    name: str,
    group: str | None,
    help: str,
    options: Collection[Option],
    first: Iterable[str],
    run: Callable[[dict[str, Any]], None],
) -> None:
    """`run` gets the flags that were typed. `--help` shows the options named in `first` before the others."""

    def callback(context: typer.Context, **flags: Any) -> None:
        typed = [name for name in flags if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"]
        run({name: True if name in bare and not flags[name] else flags[name] for name in typed})

    bare = [option.name for option in options if option.bare]
    leading = list(first)

    def place(option: Option) -> tuple[int, int]:
        if option.positional:
            return 0, 0
        if option.name in leading:
            return 1, leading.index(option.name)
        if option.panel in _LAST_PANELS:
            return 3, _LAST_PANELS.index(option.panel)
        return 2, 0

    parameters = [inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)]
    for option in sorted(options, key=place):
        parameters.append(_parameter(option, None if option.name in leading else option.panel or _MORE))
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {each.name: each.annotation for each in parameters}
    parent.command(name, help=help, rich_help_panel=group, cls=_Subcommand)(callback)


def _parameter(option: Option, panel: str | None) -> inspect.Parameter:
    kind, default = option.type, option.default
    if option.repeatable:
        kind, default = list[str] | None, None
    elif option.bare:
        kind, default = str | None, None
    shown: Any
    if option.positional:
        shown = typer.Argument(help=option.help, metavar=option.metavar or option.name.upper(), show_default=False)
        default = inspect.Parameter.empty if option.default is MISSING else option.default
    else:
        shown = typer.Option(
            flag(option.name),
            help=option.help,
            rich_help_panel=panel,
            metavar=f"[{option.takes}]" if option.bare else option.takes or _value_name(option),
            show_default=default is not False and default not in (None, ""),
        )
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, shown]
    )


def _value_name(option: Option) -> str:
    """What the help shows after a flag. A switch takes nothing."""
    if option.type is bool:
        return ""
    if option.type in (int, int | None):
        return "N"
    return "NUMBER" if option.type in (float, float | None) else "TEXT"


def _add_commands() -> None:
    for command in COMMANDS.values():
        options, first = list(command.options.offered().values()), list(command.options.MAIN)
        if command.words[0] == "customer":
            run = functools.partial(_run_customer, command)
            _add(_customer_app, command.words[1], None, command.help, options, first, run)
            continue
        if command.folder == "none":
            run = functools.partial(command.call, progress=True)
        else:
            run = functools.partial(_run_job, command)
            options += OutputOptions.offered().values()
            first.append("out")
        _add(app, command.name, command.group, command.help, options, first, run)
    help = "Draw a run's page again, or join a model's runs into a release decision."
    _add(app, "report", "Measure", help, ReportOptions.offered().values(), ReportOptions.offered(), _run_report)


_add_commands()
