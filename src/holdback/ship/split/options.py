"""The options of `split` and `join`."""

from dataclasses import dataclass

from holdback.core.option_groups import MODEL_HELP, BaseOptions, LoadOptions, require_layers_once, shard_option
from holdback.core.options import Options, argument, group, option


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Options):
    MAIN = ("private", "plan", "verified", "base")

    model: str = argument(MODEL_HELP)
    private: str | None = option(None, "The private layers: a prefix, such as 0 or 0-3.", takes="LAYERS")
    plan: str | None = option(None, "Take the private layers from this plan's folder.", takes="PATH")
    verified: tuple[str, ...] = option(
        (), "The folder of a `check` or `verify` run on these weights. Repeat for more.", takes="PATH"
    )
    base: BaseOptions = group(BaseOptions)
    accept_leak: bool = option(False, "Write the public bundle even if it leaks, or nothing shows that it does not.")
    publish_settings: bool = option(
        False, "Publish your own chat template and generation settings, with any system prompt in them."
    )
    loading: LoadOptions = group(LoadOptions)
    shard_mib: int = shard_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_layers_once(self.private, self.plan)


@dataclass(frozen=True, kw_only=True)
class JoinOptions(Options):
    public: str = argument("The public bundle, as `split` wrote it.")
    private: str = argument("The private bundle.")
    shard_mib: int = shard_option()
