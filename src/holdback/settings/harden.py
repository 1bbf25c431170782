"""The flags of `harden`."""

from dataclasses import dataclass

from holdback.settings.common import MODEL_HELP, DataSettings, LoadSettings
from holdback.settings.flags import argument


@dataclass(frozen=True, kw_only=True)
class HardenSettings(LoadSettings, DataSettings):
    model: str = argument(MODEL_HELP)
