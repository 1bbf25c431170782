"""The flags of `tune`."""

import math
from dataclasses import dataclass

from holdback.errors import InputError
from holdback.settings.common import DataSettings, DeviceFlag, MemorySettings, RemoteCodeFlag
from holdback.settings.flags import argument, option


@dataclass(frozen=True, kw_only=True)
class TuneSettings(RemoteCodeFlag, DeviceFlag, MemorySettings, DataSettings):
    public: str = argument("A public bundle: a folder or a hub name.")
    url: str | None = option(None, "The private half's server. The key comes from HOLDBACK_API_KEY.")
    private_bundle: str | None = option(None, "For the owner: the private bundle, in place of --url.")
    states: str | None = option(None, "Keep the fetched states here, for later runs. Default: in --out.")
    lora: int | None = option(
        None, "Train a LoRA adapter of this rank, not the layers.", panel="Training", between=(1, 4096)
    )
    epochs: int = option(1, "Passes over the data. States are fetched only once.", panel="Training", between=(1, 1000))
    learning_rate: float | None = option(
        None, "Default: by the model's width and --lora.", panel="Training", positive=math.inf
    )
    batch_tokens: int = option(2048, "Tokens per step.", panel="Training", between=(2, 2**24))
    precision: str = option(
        "float32", "Of matrix products: float32 or bfloat16.", panel="Training", choices=("float32", "bfloat16")
    )
    rows: int = option(100_000, "Draw at most this many rows.", panel="Data", between=(2, 10**9))

    def __post_init__(self) -> None:
        if not self.data:
            raise InputError("There is nothing to tune on", "Give --data a file of examples.")
        if (self.url is None) == (self.private_bundle is None):
            raise InputError(
                "The private half must be named once", "Give either --url ADDRESS or --private-bundle FOLDER."
            )
        super().__post_init__()
