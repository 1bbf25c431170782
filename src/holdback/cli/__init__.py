"""The `holdback` command. Each subcommand is a thin shell over the function of the same name."""

import argparse
import contextlib
import errno
import io
import os
import sys
from typing import Annotated, NoReturn

import typer
from typer.core import TyperGroup

from holdback.api.old_passes import VERDICT_COMMANDS, withdraw_old_passes
from holdback.cli.commands import COMMANDS, SwitchForHelp
from holdback.errors import HoldbackError, InputError, RunError, first_line
from holdback.results.formats import printable
from holdback.version import __version__


class _Group(SwitchForHelp, TyperGroup):
    pass


app = typer.Typer(cls=_Group, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
for command in COMMANDS:
    command.add_to(app)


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
    if not words or words[0] not in VERDICT_COMMANDS:
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("--out", "--junit", "--sarif", "--config", "--plan"):
        parser.add_argument(name, nargs="?")
    parser.add_argument("--verified", nargs="?", action="append")
    # The error that ended the run is the one to report.
    with contextlib.suppress(argparse.ArgumentError, HoldbackError, OSError, ValueError):
        withdraw_old_passes(words[0], vars(parser.parse_known_args(words[1:])[0]))


def _explain(error: Exception) -> HoldbackError:
    if isinstance(error, HoldbackError):
        return error
    if hasattr(error, "format_message"):
        return InputError(error.format_message(), "See --help.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError("The disk is full", "Free some space and run the same command again.")
    if isinstance(error, OSError) and error.filename:
        return InputError(f"Cannot use {error.filename} ({error.strerror})", "Check the path and its permissions.")
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "allocate memory")):
        return RunError("Memory ran out", "Try a lower --max-tokens, --dtype bfloat16 or, with plan, --stream.")
    return RunError(
        f"The run failed with {type(error).__name__}: {first_line(error)}",
        "Set HOLDBACK_DEBUG=1 and run it again to see where.",
    )
