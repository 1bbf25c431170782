"""The commands. Each is the public function of its name, with the flags that its settings declare."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import holdback
from holdback.cli.running import Runner, run_check, run_job, run_report, run_server
from holdback.settings.audit import AuditSettings
from holdback.settings.check import CheckFiles, CheckSettings
from holdback.settings.common import JunitFlag, OutputSettings
from holdback.settings.flags import Flags, flag, flag_of
from holdback.settings.guard import GuardSettings
from holdback.settings.harden import HardenSettings
from holdback.settings.plan import PlanSettings
from holdback.settings.report import ReportSettings
from holdback.settings.reproduce import ReproductionSettings
from holdback.settings.serve import ServeSettings
from holdback.settings.split import JoinSettings, SplitSettings
from holdback.settings.trace import MarkSettings, MatchSettings
from holdback.settings.tune import TuneSettings
from holdback.settings.verify import SweepSettings, VerifySettings

_KEY = "\n\nA key for a server is read from HOLDBACK_API_KEY."
_SUSPECT_KEY = "\n\nA suspect's server is sent stretches of --data, and no key but HOLDBACK_SUSPECT_KEY."
_PANELS = (None, "Data", "Server", "Training", "Benchmarks", "Network", "Model", "Output")
_VALUES: dict[object, str] = {
    **dict.fromkeys([str, str | None, list[str] | None], "TEXT"),
    **dict.fromkeys([int, int | None], "N"),
    **dict.fromkeys([float, float | None], "NUMBER"),
    bool: "",
}
"""What the help shows after a flag. A switch takes nothing."""


class SwitchForHelp:
    """Typer would show `--help` as if it took a value."""

    def get_help_option(self, context: Any) -> Any:
        if option := super().get_help_option(context):  # type: ignore[misc]
            option.metavar = ""
        return option


class _Command(SwitchForHelp, TyperCommand):
    pass


@dataclasses.dataclass(frozen=True)
class Command:
    group: str
    name: str
    help: str
    settings: tuple[type[Flags], ...]
    runner: Runner = run_job

    def add_to(self, app: typer.Typer) -> None:
        def callback(context: typer.Context, **flags: Any) -> None:
            given = (name for name in flags if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE")
            self.runner(getattr(holdback, self.name), {name: flags[name] for name in given})

        context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
        parameters = [context, *self._parameters()]
        callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        callback.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(self.name, help=self.help, rich_help_panel=self.group, cls=_Command)(callback)

    def _parameters(self) -> Iterator[inspect.Parameter]:
        groups: tuple[type[Flags], ...] = (
            (*self.settings, OutputSettings) if self.runner in (run_job, run_check) else self.settings
        )
        kinds = {name: kind for group in groups for name, kind in typing.get_type_hints(group).items()}
        fields = [each for group in groups for each in dataclasses.fields(group) if each.name not in group.continued()]
        return (_parameter(field, kinds[field.name]) for field in sorted(fields, key=_place))


def _place(field: dataclasses.Field[Any]) -> tuple[bool, float]:
    declared = flag_of(field)
    return not declared.positional, _PANELS.index(declared.panel) if declared.panel in _PANELS else 0.5


def _parameter(field: dataclasses.Field[Any], kind: Any) -> inspect.Parameter:
    declared, default = flag_of(field), field.default
    if typing.get_origin(kind) is tuple or declared.rest:
        kind, default = list[str] | None, None
    shown: Any
    if declared.positional:
        shown = typer.Argument(help=declared.help, metavar=declared.metavar or field.name.upper(), show_default=False)
        kind, default = (kind | None, None) if declared.optional else (kind, inspect.Parameter.empty)
    else:
        names = dict.fromkeys([flag(field.name), "--" + field.name.replace("_", "-")])
        shown = typer.Option(
            *names,
            help=declared.help,
            rich_help_panel=declared.panel,
            metavar=_VALUES.get(kind),
            show_default=default is not False and default not in (None, ""),
        )
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, shown]
    )


COMMANDS = (
    Command("Decide", "plan", "Find out what you can ship, and how. Start here.", (PlanSettings,)),
    Command(
        "Decide",
        "check",
        "Run all that one deployment requires, and give one verdict." + _KEY,
        (CheckSettings, CheckFiles),
        run_check,
    ),
    Command("Decide", "verify", "Run the attacks against a choice of private layers.", (VerifySettings, JunitFlag)),
    Command(
        "Decide", "sweep", "Compare many choices of private layers, by default against finetune.", (SweepSettings,)
    ),
    Command(
        "Decide",
        "audit",
        "Measure what a model's outputs, or a server's replies, give away about its last layer." + _KEY,
        (AuditSettings,),
    ),
    Command("Protect", "harden", "Move a fine-tune into its first layers, so the rest is the base.", (HardenSettings,)),
    Command(
        "Protect",
        "guard",
        "Run a proxy that keeps a server's last layer from leaking.",
        (GuardSettings, holdback.GuardPolicy),
        run_server,
    ),
    Command("Ship", "split", "Write a model as a public and a private bundle.", (SplitSettings,)),
    Command("Ship", "join", "Put two bundles together into the original model.", (JoinSettings,)),
    Command(
        "Ship", "serve", "Serve the private layers to customers, or the whole model.", (ServeSettings,), run_server
    ),
    Command("Ship", "tune", "Fine-tune the public layers, in full or with LoRA.", (TuneSettings,)),
    Command(
        "Trace",
        "mark",
        "Write a copy of a model that names its customer.\n\nYour secret is read from HOLDBACK_MARK_KEY.",
        (MarkSettings,),
    ),
    Command(
        "Trace",
        "match",
        "Tell whether a suspect model is yours, and whose copy it is." + _SUSPECT_KEY,
        (MatchSettings,),
    ),
    Command(
        "Show",
        "report",
        "Draw a run's page again, or join a model's runs into a release decision.",
        (ReportSettings,),
        run_report,
    ),
    Command("Show", "reproduce", "Run one of the papers' experiments, and test its claims.", (ReproductionSettings,)),
)
