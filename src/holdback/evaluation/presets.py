"""The settings that a preset fills in where the user gave none."""

from dataclasses import dataclass, replace
from typing import Literal

from holdback.settings.verify import AttackSettings

DEFAULT_BUDGET = 100_000
_MOST_DEFAULT_STEPS = 2000


@dataclass(frozen=True, kw_only=True)
class Preset:
    copiers: tuple[str, ...] = ()
    """Empty for every attack that applies."""
    budget: int | None = None
    query_rows: int | None = None
    """With data and no budget, the tokens of this many rows are the budget."""
    seeds: int = 1
    epochs: int = 1
    learning_rate: float | None = None
    weight_decay: float = 0.0
    schedule: Literal["linear", "cosine"] = "linear"
    batch_tokens: int | None = None
    batch_rows: int | None = None
    scoring_rows: int = 48
    precision: str = "auto"

    def tokens_per_step(self, budget: int) -> int | None:
        """Small batches learn most from a small budget, and large ones keep a large budget quick."""
        return None if self.batch_rows else self.batch_tokens or max(512, budget // _MOST_DEFAULT_STEPS)


_PRESETS = {
    "default": Preset(),
    # Appendix C of the EX-Priv paper.
    "paper": Preset(
        copiers=("finetune",),
        query_rows=51_000,
        seeds=3,
        epochs=5,
        learning_rate=2e-5,
        weight_decay=0.1,
        schedule="cosine",
        batch_rows=128,
        scoring_rows=1500,
        precision="bfloat16",
    ),
}


def resolve(settings: AttackSettings) -> Preset:
    names = ("copiers", "budget", "seeds", "epochs", "learning_rate", "batch_tokens", "scoring_rows")
    preset = replace(_PRESETS[settings.preset], **{n: value for n in names if (value := getattr(settings, n))})
    if settings.precision != "auto":
        preset = replace(preset, precision=settings.precision)
    if preset.budget is None and not (preset.query_rows and settings.data):
        preset = replace(preset, budget=DEFAULT_BUDGET)
    return replace(preset, batch_rows=None) if settings.batch_tokens else preset
