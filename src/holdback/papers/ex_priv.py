"""EX-Priv's experiments on real models, as runs of `plan` and `sweep` that each have their own folder and resume."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from holdback.api import plan, sweep
from holdback.core.errors import InputError
from holdback.core.option_groups import LoadOptions
from holdback.core.options import flag
from holdback.core.results import RESULT_FILE, read_result
from holdback.core.run import Run
from holdback.decide.plan.options import PlanOptions
from holdback.decide.plan.result import PlanResult
from holdback.decide.verify.options import SweepOptions
from holdback.decide.verify.result import SweepResult
from holdback.model.opening import open_model
from holdback.papers.ex_priv_claims import ModelRuns, claims_of
from holdback.papers.ex_priv_figures import figures_of, tables_of
from holdback.papers.options import ReproductionOptions
from holdback.papers.result import ExperimentOutcome

SMALL_BUDGET = 16_000
_SMALL_SCORING_ROWS = 16
_SMALL_BENCHMARKS = {"benchmarks": ("arc_easy", "piqa", "lambada_openai"), "benchmark_rows": 50}
# 51,000 rows and five passes. The paper gives no length, so a row is taken to have 250 tokens.
_PAPER_TRAINED_TOKENS = 51_000 * 250 * 5
_MACHINE_SETTINGS = (
    "device",
    "dtype",
    "stream",
    "micro_batch_tokens",
    "recompute",
    "data",
    "benchmark_data",
    "run_generated_code",
)


@dataclass(frozen=True)
class Victim:
    name: str
    parameters: float
    seeds: int
    sets: Mapping[str, Sequence[str]]
    """The private layers that each attack meets."""


# The first layer, and those that are even when counted from 1.
_PAPER_SETS = {"finetune": ["0", *map(str, range(1, 32, 2))]}
VICTIMS = {
    "small": [
        Victim("distilbert/distilgpt2", 82e6, 1, {"finetune": [*"012345"]}),
        Victim("openai-community/gpt2", 124e6, 1, {"finetune": ["0", "6", "11"]}),
    ],
    "paper": [
        Victim(name, 7e9, 3, _PAPER_SETS)
        for name in ("meta-llama/Llama-2-7b-chat-hf", "mistralai/Mistral-7B-v0.1", "tiiuae/falcon-7b")
    ],
}


@dataclass(frozen=True)
class Piece:
    options: PlanOptions | SweepOptions
    folder: Path
    flops: float = 0.0
    """Of training, as if every surrogate trained the whole model."""

    @property
    def command(self) -> str:
        name = "plan" if isinstance(self.options, PlanOptions) else "sweep"
        return f"{self.options.command(name)} --out {shlex.quote(str(self.folder))}"

    def run(self, *, progress: bool) -> None:
        function: Any = plan if isinstance(self.options, PlanOptions) else sweep
        function(self.options.model, **self.options.changed(), out=self.folder, progress=progress)

    def finished(self) -> PlanResult | SweepResult | None:
        """A piece may have been run on another machine, where the same files had other paths."""
        if not (self.folder / RESULT_FILE).exists():
            return None
        kind: type[PlanResult | SweepResult] = PlanResult if isinstance(self.options, PlanOptions) else SweepResult
        result = read_result(self.folder, kind, fix="Choose another --out.")
        found = vars(result.settings)
        wanted = {name: value for name, value in self.options.flags().items() if name not in _MACHINE_SETTINGS}
        changed = [flag(name) for name, value in wanted.items() if found.get(name, value) != value]
        if _file_names(result.settings.data) != _file_names(self.options.data.sources):
            changed.append("--data")
        if changed:
            raise InputError(
                f"{self.folder} holds a run that differs in {changed[0]}",
                "Repeat that run as it was, or choose another --out.",
            )
        return result


def pieces_of(
    victim: Victim, scale: str, root: Path, *, budget: int | None, benchmark_data: str | None, **shared: Any
) -> Iterator[Piece]:
    """`shared` holds settings of both `plan` and `sweep`."""
    folder, paper = root / victim.name.split("/")[-1], scale == "paper"
    yield Piece(
        PlanOptions.of(
            {"model": victim.name, "no_base": True, "samples": 1500 if paper else None, "fit_tokens": 0, **shared}
        ),
        folder / "plan",
    )
    for attack, sets in victim.sets.items():
        method: dict[str, Any] = {"no_base": True, "scoring_rows": None if paper else _SMALL_SCORING_ROWS}
        if paper:
            method |= {"preset": "paper", "deployment": "hosted", "outputs": "text", "benchmarks": ("paper",)}
        elif attack == "finetune":
            method |= _SMALL_BENCHMARKS
        options = SweepOptions.of(
            {
                "model": victim.name,
                "private": tuple(sets),
                "attacks": (attack,),
                "seeds": victim.seeds,
                "budget": budget or (None if paper else SMALL_BUDGET),
                "benchmark_data": benchmark_data if "benchmarks" in method else None,
                **method,
                **shared,
            }
        )
        tokens = options.budget * (5 if paper else 1) if options.budget else _PAPER_TRAINED_TOKENS
        yield Piece(options, folder / attack, 6 * victim.parameters * tokens * victim.seeds * (len(sets) + 1))


def _file_names(sources: Sequence[str]) -> list[str]:
    return [Path(source).name for source in sources]


_GPU_FLOPS = 400e12


def reproduce(options: ReproductionOptions, run: Run) -> ExperimentOutcome:
    folder, progress = run.folder("ex-priv, which is made of many long runs,"), run.progress
    shared = {name: getattr(options, name) for name in ("data", "seed", "device", "budget", "benchmark_data")}
    pieces = {victim.name: list(pieces_of(victim, options.scale, folder, **shared)) for victim in _victims(options)}
    remaining = [piece for group in pieces.values() for piece in group if piece.finished() is None]
    # The paper's scale needs torchrun, so its commands are listed, and those that were run are read.
    if options.scale == "small" and not options.dry_run:
        while remaining:
            progress.note(f"{len(remaining)} to go. Running {remaining[0].command}")
            remaining.pop(0).run(progress=progress.shown)
    outcome = ExperimentOutcome(not_tried=_to_do(remaining))
    for name, group in pieces.items():
        runs = ModelRuns.of(Path(name).name, [result for piece in group if (result := piece.finished())])
        outcome += ExperimentOutcome(
            claims=tuple(claims_of(runs)),
            tables=tuple(tables_of(runs)),
            figures=tuple(figures_of(runs)),
            models=runs.models[:1],
        )
    return outcome


def _victims(options: ReproductionOptions) -> list[Victim]:
    victims = VICTIMS[options.scale]
    if chosen := [victim for victim in victims if options.model in (None, victim.name)]:
        return chosen
    assert options.model is not None
    architecture = open_model(options.model, LoadOptions(device="cpu", stream=True)).architecture
    last = architecture.depth - 1
    sets = [*dict.fromkeys(str(round(last * quarter / 4)) for quarter in range(5)), *(["0-1"] if last else [])]
    return [Victim(options.model, architecture.parameters, victims[-1].seeds, {"finetune": sets, "boundary": sets})]


def _to_do(pieces: list[Piece]) -> tuple[str, ...]:
    if not pieces:
        return ()
    flops = sum(piece.flops for piece in pieces)
    cost = f"up to {flops:.1e} FLOPs of training"
    if (hours := flops / _GPU_FLOPS / 3600) >= 1:
        cost += f", or {hours:.0f} hours of a GPU at 400 TFLOP/s"
    return (f"the runs below: {cost}", *(f"not run yet: {piece.command}" for piece in pieces))
