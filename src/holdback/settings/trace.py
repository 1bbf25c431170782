"""The flags of `mark` and `match`."""

import re
from dataclasses import dataclass, fields
from pathlib import Path

from holdback.errors import InputError
from holdback.settings.common import (
    MODEL_HELP,
    ConnectionSettings,
    DataSettings,
    LoadSettings,
    ShardFlag,
    VictimSettings,
)
from holdback.settings.flags import argument, option, with_default

VECTORS = 8
MARK_KL = 0.005
EVIDENCE_TOKENS, ROW_TOKENS = 8192, 128
SECRET_VARIABLE = "HOLDBACK_MARK_KEY"

_BARE_ADDRESS = re.compile(r"[\w.-]+:\d+(/|$)")
_MARKS = "Marks"


def check_customer(name: object) -> None:
    """A name that is easily typed in two ways would make a mark that is not found again."""
    if not isinstance(name, str) or not name or name != name.strip() or not name.isprintable():
        raise InputError(
            f"--customer is {name!r:.60}" if name else "--customer is not given",
            "Give the customer's name, in printable characters and with no space at either end.",
        )


@dataclass(frozen=True, kw_only=True)
class MarkSettings(ShardFlag, LoadSettings, DataSettings):
    model: str = argument(MODEL_HELP)
    customer: str | None = option(None, "Who gets this copy. Keep the name: `match` needs it, letter for letter.")
    base: str | None = option(None, "What an adapter is applied to, if the base that it names cannot be used.")
    kl: float = option(MARK_KL, "The most that the mark may cost: KL from the unmarked model, per token.", positive=1)
    max_tokens: int = with_default(DataSettings, "max_tokens", ROW_TOKENS)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_customer(self.customer)


@dataclass(frozen=True, kw_only=True)
class MatchSettings(LoadSettings, ConnectionSettings, DataSettings):
    model: str = argument("Your model, unmarked: a hub name or a folder. For an address, a GGUF file will do.")
    url: str = argument(
        "A folder, a hub name, an adapter, a GGUF file, or an address such as `http://127.0.0.1:8080/v1`.", "SUSPECT"
    )
    base: str | None = with_default(VictimSettings, "base", None)
    other_bases: tuple[str, ...] = with_default(VictimSettings, "other_bases", ())
    no_relative: bool = with_default(VictimSettings, "no_relative", False)
    customer: tuple[str, ...] = option((), "Look for this customer's mark. Repeat for more.", panel=_MARKS)
    keys: str | None = option(None, "Look for the mark of each customer in this keys file of `serve`.", panel=_MARKS)
    tokens: int = option(
        EVIDENCE_TOKENS, "Of the suspect's states, outputs or text, to test.", panel=_MARKS, between=(64, 10**7)
    )
    vectors: int = option(VECTORS, "How many output vectors to compare.", panel="Server", between=(1, 1000))
    max_tokens: int = with_default(DataSettings, "max_tokens", ROW_TOKENS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base and self.no_relative:
            raise InputError("--base and --no-base contradict each other", "Leave one out.")
        if _BARE_ADDRESS.match(self.url) and not Path(self.url).exists():
            raise InputError("An address needs its scheme", "Give one such as http://localhost:8080/v1.")
        for name in self.customer:
            check_customer(name)
        if not self.tests_marks:
            self.refuse(["tokens"], "does nothing without --customer or --keys")
        if not self.is_server:
            server_only = ["vectors", *(field.name for field in fields(ConnectionSettings))]
            self.refuse(server_only, "is for a server, whose address starts with http:// or https://")

    @property
    def is_server(self) -> bool:
        return "://" in self.url

    @property
    def tests_marks(self) -> bool:
        return bool(self.customer) or self.keys is not None

    @property
    def bases(self) -> tuple[str, ...]:
        return (self.base, *self.other_bases) if self.base else ()
