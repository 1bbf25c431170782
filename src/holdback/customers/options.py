"""The options of `customer add`, `set`, `list`, `rotate` and `revoke`."""

from dataclasses import dataclass
from typing import ClassVar

from holdback.core.errors import InputError
from holdback.core.option_groups import BaseOptions, LoadOptions, seed_option
from holdback.core.options import Options, argument, group, option, option_of
from holdback.data.options import DataOptions
from holdback.guarding.keys import DEFAULT_FILE, LARGEST_QUOTA

DEFAULT_QUOTA = 1_000_000
_ADAPTER = "An adapter that was tuned at home"


@dataclass(frozen=True, kw_only=True)
class LimitOptions(Options):
    quota: int | None = option(
        None,
        f"Tokens read and written, for all time. A new customer gets {DEFAULT_QUOTA:,}, unless the quota is monthly.",
        between=(0, LARGEST_QUOTA),
    )
    no_quota: bool = option(False, "Set no limit for all time.")
    monthly_quota: int | None = option(None, "Tokens in each calendar month, in UTC.", between=(0, LARGEST_QUOTA))
    no_monthly_quota: bool = option(False, "Set no limit by the month.")
    requests_per_minute: int | None = option(None, "The key's rate.", between=(1, LARGEST_QUOTA))
    adapters: tuple[str, ...] = option((), "The name of an adapter that the key may use. Repeat for more.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_quota:
            self.refuse(("quota",), "contradicts --no-quota", "Leave one out.")
        if self.no_monthly_quota:
            self.refuse(("monthly_quota",), "contradicts --no-monthly-quota", "Leave one out.")

    def fields(self) -> dict[str, object]:
        """Those of the customer's table that change. None removes one."""
        changes: dict[str, object] = {}
        if self.quota is not None or self.no_quota:
            changes["quota"] = self.quota
        if self.monthly_quota is not None or self.no_monthly_quota:
            changes["monthly_quota"] = self.monthly_quota
        if self.requests_per_minute is not None:
            changes["requests_per_minute"] = self.requests_per_minute
        if self.adapters:
            changes["adapters"] = list(self.adapters)
        return changes


@dataclass(frozen=True, kw_only=True)
class TunedBase(BaseOptions):
    names: tuple[str, ...] = option_of(
        BaseOptions, "base", help="The public model that they tuned. Default: your model's base.", panel=_ADAPTER
    )


@dataclass(frozen=True, kw_only=True)
class TaskPrompts(DataOptions):
    sources: tuple[str, ...] = option_of(
        DataOptions,
        "data",
        help="Prompts like those that they will send, yours or theirs. Default: a built-in sample.",
        panel=_ADAPTER,
    )


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(Options):
    adapter: str | None = option(
        None,
        "The folder of their LoRA for the public base. Exits 1 if it is not admitted.",
        panel=_ADAPTER,
        takes="PATH",
    )
    model: str | None = option(None, "Your model, on which it is to be served.", panel=_ADAPTER, takes="PATH")
    base: TunedBase = group(TunedBase, only=("base",))
    data: TaskPrompts = group(TaskPrompts)
    shared: tuple[str, ...] = option(
        (), "A few of their rows, with answers, to choose the adapter's scale on.", panel=_ADAPTER, takes="PATH"
    )
    mark: str | None = option(None, "Your text mark. Default: one is made for the test.", panel=_ADAPTER, takes="PATH")
    tokens: int = option(
        8000,
        "Of text to retrain on, and to test on. More keeps more of their gain.",
        panel=_ADAPTER,
        between=(256, 10**8),
    )
    as_is: bool = option(
        False, "Serve their own weights, in which a hidden trigger can make a copy untraceable.", panel=_ADAPTER
    )
    seed: int = seed_option()
    loading: LoadOptions = group(LoadOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapter is None:
            self.refuse(self.offered(), "does nothing without --adapter")
        elif self.model is None:
            raise InputError("--adapter needs --model", "Name the model that it is to be served on.")


@dataclass(frozen=True, kw_only=True)
class CustomerOptions(Options):
    MAIN: ClassVar[tuple[str, ...]] = ("keys",)

    name: str = argument("The customer's name. Their marks are drawn from it, so it cannot change.", takes=None)
    keys: str = option(DEFAULT_FILE, "The file of customers and their keys.", takes="PATH")


@dataclass(frozen=True, kw_only=True)
class ListOptions(Options):
    MAIN = ("keys", "days")

    keys: str = option(DEFAULT_FILE, "The file of customers and their keys.", takes="PATH")
    usage: str | None = option(
        None, "Where the server counts spent tokens. Default: the keys' file + `.usage`.", takes="PATH"
    )
    days: int | None = option(None, "Also show the tokens of each of the last N days.", between=(1, 36_500))


@dataclass(frozen=True, kw_only=True)
class AddOptions(CustomerOptions):
    MAIN = ("keys", "quota", "monthly_quota")

    limits: LimitOptions = group(LimitOptions)
    listing: ListOptions = group(ListOptions, only=("usage",))
    tuned: AdapterOptions = group(AdapterOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        name = self.name
        if not isinstance(name, str) or not name or name != name.strip() or not name.isprintable():
            fix = "Give a name in printable characters, with no space at either end."
            raise InputError(f"The customer's name is {name!r:.60}", fix)


@dataclass(frozen=True, kw_only=True)
class SetOptions(CustomerOptions):
    MAIN = ("keys", "quota", "monthly_quota")

    limits: LimitOptions = group(LimitOptions)
    listing: ListOptions = group(ListOptions, only=("usage",))
    tuned: AdapterOptions = group(AdapterOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.limits.fields() and self.tuned.adapter is None:
            raise InputError("No limit is given, and no adapter", "Add one, such as --quota 5000000.")
