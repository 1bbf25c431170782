"""The options of `mark` and `match`."""

from dataclasses import dataclass

from holdback.core.errors import InputError
from holdback.core.option_groups import (
    MODEL_HELP,
    BaseOptions,
    LoadOptions,
    ServerOptions,
    require_scheme,
    seed_option,
    shard_option,
)
from holdback.core.options import Options, argument, group, option, option_of
from holdback.data.options import DataOptions

VECTORS = 8
MARK_KL = 0.005
TEXT_MARK_KL = 0.02
"""The default for a text mark, and the most."""
EVIDENCE_TOKENS = 8192
MOST_TEXT_TOKENS = 32_768
FILE_TOKENS = 65_536
ROW_TOKENS = 128
SECRET_VARIABLE = "HOLDBACK_MARK_KEY"

_MARKS = "Marks"


def check_customer(name: object) -> None:
    """A name that is easily typed in two ways would make a mark that is not found again."""
    if not isinstance(name, str) or not name or name != name.strip() or not name.isprintable():
        raise InputError(
            f"--customer is {name!r:.60}" if name else "--customer is not given",
            "Give the customer's name, in printable characters and with no space at either end.",
        )


@dataclass(frozen=True, kw_only=True)
class ShortRows(DataOptions):
    max_tokens: int = option_of(DataOptions, "max_tokens", default=ROW_TOKENS)


@dataclass(frozen=True, kw_only=True)
class FallbackBase(BaseOptions):
    names: tuple[str, ...] = option_of(
        BaseOptions, "base", help="What an adapter is applied to, if the base that it names cannot be used."
    )


@dataclass(frozen=True, kw_only=True)
class MarkOptions(Options):
    MAIN = ("customer", "text", "data")

    model: str = argument(MODEL_HELP)
    customer: str | None = option(None, "Who gets this copy. Keep the name: `match` needs it, letter for letter.")
    text: bool = option(False, "Write no copy, but what `guard --mark` needs to mark every customer's answers.")
    keys: str | None = option(
        None, "The keys file, which has your secret beside it and records the copy. Default: keys.toml.", takes="PATH"
    )
    kl: float | None = option(
        None,
        f"The most that the mark may cost: KL from the unmarked model, per token. Default: {MARK_KL}, or with --text "
        f"{TEXT_MARK_KL}.",
        positive=1,
    )
    base: FallbackBase = group(FallbackBase, only=("base",))
    seed: int = seed_option()
    data: ShortRows = group(ShortRows)
    loading: LoadOptions = group(LoadOptions)
    shard_mib: int = shard_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kl is None:
            object.__setattr__(self, "kl", TEXT_MARK_KL if self.text else MARK_KL)
        if not self.text:
            check_customer(self.customer)
            return
        self.refuse(["customer", "keys", "shard_mib"], "is for a marked copy; one text mark serves all customers")
        if self.budget > TEXT_MARK_KL:
            raise InputError(
                f"--kl is {self.kl:g}, and a text mark of that size would change answers noticeably",
                f"Give at most {TEXT_MARK_KL}.",
            )
        if not self.data.sources:
            raise InputError(
                "--text needs --data, since the mark goes on the tokens that your model's answers use",
                "Give a file of prompts like your customers'.",
            )

    @property
    def budget(self) -> float:
        assert self.kl is not None
        return self.kl


@dataclass(frozen=True, kw_only=True)
class MatchOptions(Options):
    MAIN = ("customer", "keys", "data")

    model: str = argument("Your model, unmarked: a hub name or a folder. For an address, a GGUF file will do.")
    url: str = argument(
        "A folder, a hub name, an adapter, a GGUF file, a file of its text, or an address such as "
        "`http://127.0.0.1:8080/v1`.",
        metavar="SUSPECT",
    )
    base: BaseOptions = group(BaseOptions)
    customer: tuple[str, ...] = option((), "Look for this customer's mark. Repeat for more.", panel=_MARKS)
    keys: str | None = option(None, "Look for the mark of each customer in this keys file.", panel=_MARKS, takes="PATH")
    tokens: int | None = option(
        None,
        f"Of the suspect's states, outputs or text, to test. Default: {EVIDENCE_TOKENS:,}; of sampled text "
        f"with a faint mark, {MOST_TEXT_TOKENS:,}; of a file, {FILE_TOKENS:,}.",
        panel=_MARKS,
        between=(64, 10**7),
    )
    seed: int = seed_option()
    data: ShortRows = group(ShortRows)
    vectors: int = option(VECTORS, "How many output vectors to compare.", panel="Server", between=(1, 1000))
    server: ServerOptions = group(ServerOptions)
    loading: LoadOptions = group(LoadOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_scheme(self.url)
        for name in self.customer:
            check_customer(name)
        if not self.tests_marks:
            self.refuse(["tokens"], "does nothing without --customer or --keys")
        if not self.is_server:
            server_only = ["vectors", *ServerOptions.offered()]
            self.refuse(server_only, "is for a server, whose address starts with http:// or https://")

    @property
    def is_server(self) -> bool:
        return "://" in self.url

    @property
    def tests_marks(self) -> bool:
        return bool(self.customer) or self.keys is not None
