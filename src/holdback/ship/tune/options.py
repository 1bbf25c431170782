"""The options of `tune`."""

from dataclasses import dataclass

from holdback.core.errors import InputError
from holdback.core.option_groups import LoadOptions, TrainingOptions, seed_option
from holdback.core.options import Options, argument, group, option, option_of
from holdback.data.options import DataOptions
from holdback.guarding.addresses import server_root


@dataclass(frozen=True, kw_only=True)
class TuneTraining(TrainingOptions):
    epochs: int = option_of(
        TrainingOptions, "epochs", default=1, help="Passes over the data. States are fetched only once."
    )
    learning_rate: float | None = option_of(
        TrainingOptions, "learning_rate", help="Default: by the model's width and --lora."
    )
    batch_tokens: int = option_of(TrainingOptions, "batch_tokens", default=2048, help="Tokens per step.")
    precision: str = option(
        "float32", "Of matrix products: float32 or bfloat16.", panel="Training", choices=("float32", "bfloat16")
    )


@dataclass(frozen=True, kw_only=True)
class TuneOptions(Options):
    MAIN = ("data", "url", "lora")

    public: str = argument("A public model, or a split's public bundle: a folder or a hub name.", metavar="MODEL")
    url: str | None = option(
        None, "For a split: its server, which is sent all of --data. The key comes from HOLDBACK_API_KEY."
    )
    private_bundle: str | None = option(
        None, "For a split's owner: the private bundle, in place of --url.", takes="PATH"
    )
    states: str | None = option(None, "Keep the fetched states here, for later runs. Default: in --out.", takes="PATH")
    seed: int = seed_option()
    data: DataOptions = group(DataOptions)
    rows: int = option(100_000, "Draw at most this many rows.", panel="Data", between=(2, 10**9))
    lora: int | None = option(
        None, "Train a LoRA of this rank. Without it, a split's public layers.", panel="Training", between=(1, 4096)
    )
    training: TuneTraining = group(TuneTraining)
    loading: LoadOptions = group(LoadOptions, only=("device", "trust_remote_code", "tokenizer", "allow_pickle"))

    def __post_init__(self) -> None:
        if not self.data.sources:
            raise InputError("There is nothing to tune on", "Give --data a file of examples.")
        super().__post_init__()
        if self.url is not None:
            server_root(self.url)  # An address with a password in it must not reach the result.

    def check_for_model(self) -> None:
        self.refuse(("states",), f"is for a split, and {self.public} is no public bundle")
        if self.lora is None:
            raise InputError(f"{self.public} is a whole model, on which `tune` trains only a LoRA", "Add --lora 16.")

    def check_for_bundle(self) -> None:
        self.refuse(("tokenizer", "allow_pickle"), "does nothing with a split")
        if (self.url is None) == (self.private_bundle is None):
            raise InputError(
                "The private half must be named once", "Give either --url ADDRESS or --private-bundle FOLDER."
            )
