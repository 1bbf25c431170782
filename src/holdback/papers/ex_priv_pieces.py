"""The runs of `plan` and `sweep` that EX-Priv's figures are made from. Each has its own folder and resumes."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from holdback.api.plan import plan
from holdback.api.sweep import sweep
from holdback.errors import InputError
from holdback.results.plan import PlanResult
from holdback.results.storage import RESULT_FILE, read_result
from holdback.results.sweep import SweepResult
from holdback.settings.flags import flag
from holdback.settings.plan import PlanSettings
from holdback.settings.verify import SweepSettings

SMALL_BUDGET = 100_000
_SMALL_BENCHMARKS = {"benchmarks": ("arc_easy", "piqa", "lambada_openai"), "benchmark_rows": 100}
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
    base: str | None = None


_PYTHIA_SETS = [*"012345", "0-1", "0-2", "0-3", "0-4", "0-5"]
_SMOLLM2_LAYERS, _SMOLLM2_PREFIXES = ["0", "7", "14", "21", "28"], ["0-1", "0-3", "0-7", "0-14"]
# The first layer, and those that are even when counted from 1.
_PAPER_SETS = {"finetune": ["0", *map(str, range(1, 32, 2))]}
VICTIMS = {
    "small": [
        Victim(
            "EleutherAI/pythia-14m", 14e6, 3, dict.fromkeys(("finetune", "frozen", "skip", "boundary"), _PYTHIA_SETS)
        ),
        Victim("distilbert/distilgpt2", 82e6, 1, {"finetune": [*"01245", "0-1"], "boundary": [*"01245", "0-1"]}),
        Victim(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            135e6,
            1,
            {
                "finetune": [*_SMOLLM2_LAYERS, "0-1"],
                "boundary": [*_SMOLLM2_LAYERS, *_SMOLLM2_PREFIXES],
                "boundary-relative": ["0", *_SMOLLM2_PREFIXES],
            },
            base="HuggingFaceTB/SmolLM2-135M",
        ),
    ],
    "paper": [
        Victim(name, 7e9, 3, _PAPER_SETS)
        for name in ("meta-llama/Llama-2-7b-chat-hf", "mistralai/Mistral-7B-v0.1", "tiiuae/falcon-7b")
    ],
}


@dataclass(frozen=True)
class Piece:
    settings: PlanSettings | SweepSettings
    folder: Path
    flops: float = 0.0
    """Of training, as if every surrogate trained the whole model."""

    @property
    def command(self) -> str:
        name = "plan" if isinstance(self.settings, PlanSettings) else "sweep"
        return f"{self.settings.command(name)} --out {shlex.quote(str(self.folder))}"

    def run(self, *, progress: bool) -> None:
        function: Any = plan if isinstance(self.settings, PlanSettings) else sweep
        changed = {name: getattr(self.settings, name) for name in self.settings.changed}
        function(self.settings.model, **changed, out=self.folder, progress=progress)

    def finished(self) -> PlanResult | SweepResult | None:
        """A piece may have been run on another machine, where the same files had other paths."""
        if not (self.folder / RESULT_FILE).exists():
            return None
        result = read_result(self.folder)
        if not isinstance(result, PlanResult | SweepResult) or type(result.settings) is not type(self.settings):
            raise InputError(f"{self.folder} holds a {result.kind} result", "Choose another --out.")
        found = {**vars(result.settings), **{name: vars(self.settings).get(name) for name in _MACHINE_SETTINGS}}
        changed = [flag(name) for name, value in vars(self.settings).items() if found[name] != value]
        if _file_names(result.settings.data) != _file_names(self.settings.data):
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
        PlanSettings(model=victim.name, no_relative=True, samples=1500 if paper else None, **shared), folder / "plan"
    )
    for attack, sets in victim.sets.items():
        method: dict[str, Any] = {"base": victim.base} if "relative" in attack else {"no_relative": True}
        if paper:
            method |= {"preset": "paper", "deployment": "hosted", "outputs": "text", "benchmarks": ("paper",)}
        elif attack == "finetune":
            method |= _SMALL_BENCHMARKS
        settings = SweepSettings(
            model=victim.name,
            private=tuple(sets),
            copiers=(attack,),
            seeds=victim.seeds,
            budget=budget or (None if paper else SMALL_BUDGET),
            benchmark_data=benchmark_data if "benchmarks" in method else None,
            **method,
            **shared,
        )
        tokens = settings.budget * (5 if paper else 1) if settings.budget else _PAPER_TRAINED_TOKENS
        yield Piece(settings, folder / attack, 6 * victim.parameters * tokens * victim.seeds * (len(sets) + 1))


def _file_names(sources: Sequence[str]) -> list[str]:
    return [Path(source).name for source in sources]
