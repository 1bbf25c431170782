"""The options of `plan`."""

from dataclasses import dataclass

from holdback.core.option_groups import MODEL_HELP, BaseOptions, LoadOptions, epsilon_option, seed_option
from holdback.core.options import Options, argument, group, option
from holdback.data.options import DataOptions

NEEDS = ("answers", "tuning", "premises")

OWN_SERVER = "http://127.0.0.1:8080"
KEYS_FILE = "keys.toml"
PROMPTS_FILE = "prompts.jsonl"
EXAMPLE_CUSTOMERS = {"answers": "acme", "tuning": "globex", "premises": "initech"}
"""The commands that a plan prints name these. Each need has a customer of its own, so that all can be run."""


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    MAIN = ("data", "need", "base")

    model: str = argument(MODEL_HELP)
    need: str = option(
        "answers",
        "What your customers need, whose advice comes first: answers, tuning (they train it on their own hardware) "
        "or premises (they run all of it).",
        choices=NEEDS,
    )
    base: BaseOptions = group(BaseOptions)
    student: str | None = option(
        None, "A public model to train on the answers, for a model with no base. Default: the base.", takes="PATH"
    )
    distil_tokens: int | None = option(
        None,
        "Run the full distillation attack up to this many tokens; 0 runs none. Default: the short one, if it is quick.",
        between=(0, 10**9),
    )
    price: float = option(1.0, "What you charge, in dollars for a million tokens.", positive=1e9)
    epsilon: float = epsilon_option()
    samples: int | None = option(
        None, "Score this many rows. Default: as few as settle the choice.", between=(1, 1_000_000)
    )
    max_samples: int | None = option(
        None,
        "The most rows that a close score may read. Default: 32 to 1,500, the fewer the larger the model.",
        between=(1, 1_000_000),
    )
    seeds: int = option(3, "How many random draws to average over.", between=(1, 100))
    curve: bool = option(False, "Score and borrow every prefix, and score every single layer.")
    fit_tokens: int | None = option(
        None,
        "The boundary fit's query tokens; 0 leaves it out. Default: 4,096 for a plain fine-tune, else 16,384.",
        between=(0, 10**8),
    )
    seed: int = seed_option()
    data: DataOptions = group(DataOptions)
    loading: LoadOptions = group(LoadOptions)
    stream: bool = option(False, "Hold one layer at a time even if all fit.", panel="Model")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples:
            self.refuse(["max_samples"], "does nothing with --samples", "Leave one out.")
