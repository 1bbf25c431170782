"""The options of `verify` and `sweep`."""

from dataclasses import dataclass

from holdback.core.errors import InputError
from holdback.core.option_groups import (
    MODEL_HELP,
    BaseOptions,
    BenchmarkOptions,
    LoadOptions,
    TrainingOptions,
    epsilon_option,
    junit_option,
    seed_option,
)
from holdback.core.options import Options, argument, group, option
from holdback.data.options import DataOptions

EVERYTHING = "everything"
"""As `--private`: nothing is published, not even the embedding and the head."""


@dataclass(frozen=True, kw_only=True)
class AttackOptions(Options):
    """None leaves a choice to the preset. The result's `method` holds what was chosen."""

    model: str = argument(MODEL_HELP)
    deployment: str = option(
        "split", "split: customers run the public layers. hosted: you run the whole model.", choices=("split", "hosted")
    )
    outputs: str = option("logits", "What a hosted model answers with: logits or text.", choices=("logits", "text"))
    attacks: tuple[str, ...] = option((), "Run only these attacks, with commas between.", commas=True)
    budget: int | None = option(
        None, "The query tokens that each attack may spend. Default: 100,000.", between=(2, 10**9)
    )
    base: BaseOptions = group(BaseOptions)
    epsilon: float = epsilon_option()
    seed: int = seed_option()
    defence: str | None = option(
        None, "Judge this defence on top of the private layers: permuted, rotated, noise or marked.", panel="Defence"
    )
    strength: float | None = option(None, "The defence's strength, if it has one.", panel="Defence", positive=1000)
    customer: str | None = option(None, "Whose mark the defence marked adds.", panel="Defence")
    data: DataOptions = group(DataOptions)
    scoring_rows: int | None = option(
        None, "Rows kept out of training to score on. Default: 48.", panel="Data", between=(2, 100_000)
    )
    preset: str = option(
        "default", "default, or paper for EX-Priv's settings.", panel="Training", choices=("default", "paper")
    )
    seeds: int | None = option(
        None, "How many times to run each attack. Default: 1.", panel="Training", between=(1, 100)
    )
    training: TrainingOptions = group(TrainingOptions)
    benchmarks: BenchmarkOptions = group(BenchmarkOptions)
    loading: LoadOptions = group(LoadOptions)
    save_replicas: bool = option(False, "Keep each surrogate as a Hugging Face folder.", panel="Output")

    def __post_init__(self) -> None:
        super().__post_init__()
        if "distil" in self.attacks:
            raise InputError(
                "The attack distil learns from answers alone, and this command attacks published layers",
                "Run `holdback plan MODEL --data FILE --distil-tokens 32000`.",
            )
        if self.deployment == "split" and self.outputs == "text":
            raise InputError(
                "In a split deployment customers run the head themselves, so they always have the logits",
                "Add --deployment hosted, or leave out --outputs text.",
            )


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(AttackOptions):
    MAIN = ("private", "plan", "data", "deployment", "budget")

    private: str | None = option(
        None,
        "The private layers, counted from 0: such as 0, 0-3,7, last, all or none. "
        "everything also withholds the embedding and the head, as a control.",
        takes="LAYERS",
    )
    plan: str | None = option(None, "Take the layers, base and data from this plan's folder.", takes="PATH")
    search: bool = option(False, "Find the smallest prefix that holds.")
    stop_at_leak: bool = option(False, "Grow the budget, cheapest attacks first, and stop at the first leak.")
    junit: str | None = junit_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.private is not None, self.plan is not None, self.search].count(True) != 1:
            raise InputError(
                "The private layers must be named once", "Give one of --private LAYERS, --plan DIR and --search."
            )
        if self.private == EVERYTHING and (others := set(self.attacks) - {"finetune"}):
            raise InputError(f"The attack {min(others)} needs some part to be published", "Use --attacks finetune.")
        if self.private == EVERYTHING:
            self.refuse(["defence"], "needs some part to be published")
        if self.search:
            self.refuse(["stop_at_leak"], "adds nothing to --search, which drops each prefix at its first leak")


@dataclass(frozen=True, kw_only=True)
class SweepOptions(AttackOptions):
    MAIN = ("private", "prefixes", "data", "attacks")

    private: tuple[str, ...] = option((), "A set of layers to try. Repeat it. Default: each layer.", takes="LAYERS")
    prefixes: bool = option(False, "Try each prefix, not each single layer.")
    every: int = option(1, "Try every nth layer or prefix only.", between=(1, 10_000))
    baselines: bool = option(False, "Set EX-Priv's prefix, or the sets of --private, beside DarkneTZ and SAP.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.private and (self.prefixes or self.every != 1):
            raise InputError("--private names the sets, so --prefixes and --every cannot", "Leave those out.")
        if self.baselines:
            self.refuse(["prefixes", "every", "defence"], "does not go with --baselines, which names the schemes")
