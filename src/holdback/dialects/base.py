"""What a dialect says of one kind of server. Whether a server grants a route or a field is for the probes to find."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from holdback.dialects.client import Fields, Request
from holdback.dialects.replies import Reply
from holdback.dialects.transport import Address

Prompt = str | list[int]
HARMLESS_CAP = 20
"""A list gives nothing away unless it is longer than the model is wide."""


class ListField(NamedTuple):
    """A field that asks for the likeliest tokens."""

    name: str
    spell: Callable[[int], Fields]


@dataclass(frozen=True)
class Steering:
    """Fields that make some tokens come before all others."""

    channel: str
    field: str
    spell: Callable[[Sequence[Any]], Fields]
    by_text: bool = False
    """Whether `spell` takes the tokens' texts, and not their ids."""
    length: int = 1
    """How many tokens to generate before the steered one has surely come."""
    exclusive: bool = True
    """Whether every other token is ruled out."""


class ToolField(NamedTuple):
    """How a route takes one tool, named "a"."""

    spell: Callable[[Fields], Fields]
    """From the schema of its arguments."""
    choices: tuple[Fields, ...]
    """The ways to offer it: with the call forced, where the route can, and left to the model."""


@dataclass(frozen=True, kw_only=True)
class Probes:
    """The fields to try on a route, beside its usual list and its bias."""

    helpful: tuple[Fields, ...] = ()
    """Fields that make replies repeatable or name their tokens. Each group is sent only if the route takes it."""
    no_thinking: tuple[Fields, ...] = ()
    """Ways to make a reasoning model begin with its answer."""
    lists: tuple[ListField, ...] = ()
    post_sampling: tuple[Fields, ...] = ()
    """Ways to make a list show the probabilities after the samplers, best first."""
    chosen: tuple[str, ...] = ()
    """Fields that name the ids whose values are wanted."""
    echoes: tuple[tuple[str, Fields], ...] = ()
    """Requests for the prompt's own values, each with the field to blame."""
    constraints: tuple[Steering, ...] = ()
    forced_calls: tuple[Steering, ...] = ()
    """Tools whose argument must be one of the texts."""
    tools: tuple[ToolField, ...] = ()
    bans: tuple[str, ...] = ()
    """Fields that list words which the answer may not have."""
    untried: tuple[tuple[str, Fields], ...] = ()
    """Fields that are not safe to try, each with a value of the wrong type."""

    def __add__(self, other: "Probes") -> "Probes":
        names = (field.name for field in dataclasses.fields(self))
        return Probes(**{name: getattr(self, name) + getattr(other, name) for name in names})


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """How one kind of route spells a request."""

    prompt: Callable[[Prompt], Fields]
    length_fields: tuple[str, ...]
    """The first that the route takes is used."""
    top: ListField
    is_chat: bool = False
    sampling_key: str | None = None
    """The object that holds the sampling settings, if they are not at the top."""
    temperature: Callable[[float], Fields] = lambda value: {"temperature": value}
    seed_field: str = "seed"
    neutral: tuple[Fields, ...] = ({"top_p": 1}, {"top_k": -1, "min_p": 0})
    """Sampling settings that leave the distribution alone. Each group is sent only if the route takes it."""
    names_model: bool = True
    takes_ids: bool = False
    takes_bias: bool = True
    takes_choices: bool = False
    batch: Callable[[list[str]], Fields] | None = None
    """Several prompts in the place of one."""
    envelope: Callable[[Fields], Fields] = dict
    """What the whole request is put in."""
    probes: Probes = Probes()
    is_shared: bool = False
    """Whether many servers have the route, so that every dialect's `extras` are tried on it."""

    def sampling(self, fields: Fields) -> Fields:
        return {self.sampling_key: fields} if self.sampling_key else fields

    def biasing(self, amount: float) -> Steering:
        def spell(ids: Sequence[int]) -> Fields:
            return self.sampling({"logit_bias": dict.fromkeys(map(str, ids), amount)})

        return Steering("logit_bias", "logit_bias", spell, exclusive=False)


@dataclass(frozen=True)
class Route:
    path: str
    spellings: tuple[Spelling, ...]
    streamed: bool = False
    spare: bool = False
    """Another way to the same model. It matters only once the usual ways are shut."""

    @property
    def name(self) -> str:
        return f"{self.path} (streamed)" if self.streamed else self.path

    def and_streamed(self) -> list["Route"]:
        return [self, dataclasses.replace(self, streamed=True, spare=True)]


class SideRoute(NamedTuple):
    """A route that is looked for, and not taken through the probes. One that can act with no arguments is not one."""

    path: str
    channel: Literal["weights_export", "weights_change", "scores", "embeddings", "unprobed_route"]
    body: Fields | None = None
    """A request that only reads. Without one, the route is never called for effect."""


class Dialect:
    """One kind of server. Every dialect's routes are tried on every server, since a gateway can hide which it is."""

    name: ClassVar[str]
    owner: ClassVar[str | None] = None
    """Its `owned_by` in the list of models."""
    page: ClassVar[tuple[str, str] | None] = None
    """A path of its own, and a key there that shows it to be this server."""
    refusal: ClassVar[bytes | None] = None
    """What only it says of a route that it lacks."""
    goes_first: ClassVar[bool] = False
    """Whether only its own routes give token ids, which keep the later probes within the vocabulary."""
    extras: ClassVar[Probes] = Probes()
    """The fields that it adds to the routes that many servers share."""
    side_routes: ClassVar[tuple[SideRoute, ...]] = ()
    high_seeds: ClassVar[tuple[tuple[int, int], ...]] = ()
    """For each of its cumulative samplers, two seeds whose first draw is just below 1."""
    fixes: ClassVar[Mapping[str, str]] = {}
    """By channel, where the server has a flag that closes it."""

    def routes(self, address: Address) -> Sequence[Route]:
        return ()

    def read(self, document: Fields, reply: Reply) -> bool:
        """Add one JSON object to the reply, if it has this dialect's shape."""
        return False

    def details(self, address: Address, model: str) -> Request | None:
        """A request for what the server says of a model, if `page` does not."""
        return None

    def fix(self, channel: str, root: str) -> str:
        return self.fixes.get(channel) or guard_fix(root)


SCORING = {"query": "a", "items": ["b"], "label_token_ids": [60, 61]}
"""A request for two tokens' probabilities, as vLLM and SGLang spell it."""


def guard_fix(root: str) -> str:
    return f"Run `holdback guard {root}`, and let callers reach only the guard."


def merged(*parts: Fields) -> Fields:
    whole: Fields = {}
    for part in parts:
        for key, value in part.items():
            nested = isinstance(whole.get(key), dict) and isinstance(value, dict)
            whole[key] = merged(whole[key], value) if nested else value
    return whole


def messages(prompt: Prompt) -> Fields:
    return {"messages": [{"role": "user", "content": prompt}]}


def pattern(texts: Sequence[str]) -> str:
    return "(" + "|".join(re.sub(r"([.^$*+?()\[\]|])", r"\\\1", text) for text in texts) + ")"


def grammar(texts: Sequence[str]) -> str:
    return "root ::= " + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)


def by_text(field: str, spell: Callable[[Sequence[str]], Any], inside: str | None = None) -> Steering:
    """A field whose value lists the texts that the answer may be."""

    def fields(texts: Sequence[str]) -> Fields:
        return {inside: {field: spell(texts)}} if inside else {field: spell(texts)}

    return Steering("grammar", field, fields, by_text=True)


def string_schema(texts: Sequence[str]) -> Fields:
    return {"type": "string", "enum": list(texts)}


def object_schema(texts: Sequence[str]) -> Fields:
    properties = {"a": string_schema(texts)}
    return {"type": "object", "properties": properties, "required": ["a"], "additionalProperties": False}


def schemas(field: str, wrap: Callable[[Fields], Fields]) -> tuple[Steering, Steering]:
    """A string from a list; and the same inside an object, which is all that some servers take."""
    return (
        Steering("response_format", field, lambda texts: wrap(string_schema(texts)), by_text=True, length=12),
        Steering("response_format", field, lambda texts: wrap(object_schema(texts)), by_text=True, length=24),
    )
