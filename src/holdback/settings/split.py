"""The flags of `split` and `join`."""

from dataclasses import dataclass

from holdback.errors import InputError
from holdback.settings.common import MODEL_HELP, LoadSettings, ShardFlag
from holdback.settings.flags import argument, option


@dataclass(frozen=True, kw_only=True)
class SplitSettings(ShardFlag, LoadSettings):
    model: str = argument(MODEL_HELP)
    private: str | None = option(None, "The private layers: a prefix, such as 0 or 0-3.")
    plan: str | None = option(None, "Take the private layers from this plan's folder.")
    verified: tuple[str, ...] = option((), "The folder of a `check` or `verify` run on these weights. Repeat for more.")
    base: tuple[str, ...] = option(
        (), "State that this model is public, and compare with it as with those that the files name. May be repeated."
    )
    no_base: bool = option(False, "State that no public base model exists, and open none.")
    accept_leak: bool = option(False, "Write the public bundle even if it leaks, or nothing shows that it does not.")
    publish_settings: bool = option(
        False, "Publish your own chat template and generation settings, with any system prompt in them."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.private is None) == (self.plan is None):
            raise InputError("The private layers must be named once", "Give either --private LAYERS or --plan DIR.")
        if self.base and self.no_base:
            raise InputError("--base and --no-base contradict each other", "Leave one out.")

    @property
    def bases(self) -> tuple[str, ...]:
        return self.base


@dataclass(frozen=True, kw_only=True)
class JoinSettings(ShardFlag):
    public: str = argument("The public bundle, as `split` wrote it.")
    private: str = argument("The private bundle.")
