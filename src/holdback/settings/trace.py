"""The flags of `mark` and `match`."""

from dataclasses import dataclass

from holdback.settings.common import MODEL_HELP, ConnectionSettings, LoadSettings, SeedFlag
from holdback.settings.flags import argument, option

VECTORS = 8
MARK_KL = 0.005
SECRET_VARIABLE = "HOLDBACK_MARK_KEY"


@dataclass(frozen=True, kw_only=True)
class MarkSettings(LoadSettings):
    model: str = argument(MODEL_HELP)


@dataclass(frozen=True, kw_only=True)
class MatchSettings(LoadSettings, ConnectionSettings, SeedFlag):
    model: str = argument("Your model: a hub name, a folder or a GGUF file.")
    url: str = argument("The server's address, such as `http://127.0.0.1:8080/v1`.", "SUSPECT")
    vectors: int = option(VECTORS, "How many output vectors to compare.", between=(1, 1000))
