"""The models that a model comes from, and whether each is public. `model/bases.py` finds them."""

from dataclasses import dataclass
from typing import Literal

BaseStatus = Literal["named", "none", "unknown", "unasked"]
"""Whether a base exists. It is "named" if `--base` or the model's files name one, even if it went unused, and "unasked"
if the hub could not be asked for the card that may name one.
"""
Public = Literal["yes", "no", "unknown"]
NamedBy = Literal["owner", "adapter", "card", "config"]
"""`--base`, an adapter's config, `base_model` in a card, or `_name_or_path` in config.json."""
Ground = Literal["owner", "hub-public", "hub-private", "not-on-hub", "hub-not-asked", "folder", "itself", "unrecorded"]

_PUBLIC: dict[Ground, Public] = {
    "owner": "yes",
    "hub-public": "yes",
    "hub-private": "no",
    "not-on-hub": "no",
    "itself": "no",
    "hub-not-asked": "unknown",
    "folder": "unknown",
    "unrecorded": "unknown",
}
_REASONS: dict[Ground, str] = {
    "owner": "--base says that it is public",
    "hub-public": "the hub says that it is public",
    "hub-private": "the hub says that it is private",
    "not-on-hub": "the hub has no public model of that name",
    "itself": "it has the weights of this very model",
    "hub-not-asked": "holdback could not ask the hub whether it is public",
    "folder": "it is a folder, which may hold your own work",
    "unrecorded": "the version of holdback that made this result did not ask whether it is public",
}


@dataclass(frozen=True, kw_only=True)
class Ancestor:
    name: str
    named_by: NamedBy
    public: Public
    ground: Ground
    """What `public` rests on."""

    @classmethod
    def of(cls, name: str, named_by: NamedBy, ground: Ground) -> "Ancestor":
        return cls(name=name, named_by=named_by, public=_PUBLIC[ground], ground=ground)

    @property
    def why(self) -> str:
        return reason_for(self.ground)


@dataclass(frozen=True, kw_only=True)
class Ancestry:
    ancestors: tuple[Ancestor, ...] = ()
    """Those that the owner named, and then those that files name, nearest first."""
    unread: tuple[str, ...] = ()
    """Hub models whose card is not in the cache, while the hub could not be asked. They may have more ancestors."""

    @property
    def has_public(self) -> bool:
        return any(each.public == "yes" for each in self.ancestors)


def reason_for(ground: Ground) -> str:
    return _REASONS[ground]


def unconfirmed(name: str, ground: Ground) -> str:
    """The cause of every refusal, and of every withheld verdict, that a base which may be private brings."""
    return f"the base {name} is not known to be public: {reason_for(ground)}"


def unread_card(name: str) -> str:
    return f"holdback could not ask the hub for the card of {name}, which may name a public base"
