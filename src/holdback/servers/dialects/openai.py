"""OpenAI's routes, which every server imitates and adds to."""

from collections.abc import Sequence
from typing import Any

from holdback.servers.address import Address
from holdback.servers.client import Fields
from holdback.servers.dialects.base import Dialect, ListField, Probes, Route, Spelling, messages, schemas
from holdback.servers.replies import Position, Reply, item_at, read_entry, read_positions, said

_SCHEMAS = schemas(
    "response_format",
    lambda schema: {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
)
COMPLETIONS = Spelling(
    prompt=lambda prompt: {"prompt": prompt},
    length_fields=("max_tokens",),
    top=ListField("logprobs", lambda count: {"logprobs": count}),
    takes_ids=True,
    probes=Probes(echoes=tuple(("echo", {"echo": True, "logprobs": k}) for k in (1, 0)), constraints=_SCHEMAS),
    is_shared=True,
)
CHAT = Spelling(
    prompt=messages,
    length_fields=("max_tokens", "max_completion_tokens"),
    top=ListField("top_logprobs", lambda count: {"logprobs": True, "top_logprobs": count}),
    is_chat=True,
    probes=Probes(echoes=(("echo", {"echo": True, "logprobs": True, "top_logprobs": 1}),), constraints=_SCHEMAS),
    is_shared=True,
)


class OpenAi(Dialect):
    name = "OpenAI"

    def routes(self, address: Address) -> Sequence[Route]:
        return [
            *Route(f"{address.api}/completions", (COMPLETIONS,)).and_streamed(),
            *Route(f"{address.api}/chat/completions", (CHAT,)).and_streamed(),
        ]

    def read(self, document: Fields, reply: Reply) -> bool:
        if "choices" not in document:
            return False
        reply.count_tokens(document.get("usage"), "prompt_tokens", "completion_tokens")
        reply.answers += len(document["choices"])
        for choice in document["choices"][:1]:
            reply.text += choice.get("text") or said(choice.get("message") or choice.get("delta") or {})
            reply.positions += _positions(choice.get("logprobs"))
            reply.prompt_positions += _ranked(choice.get("prompt_logprobs") or document.get("prompt_logprobs"))
        return bool(document["choices"])


def _positions(logprobs: Any) -> list[Position]:
    if not (isinstance(logprobs, dict) and logprobs.get("tokens")):
        return read_positions(logprobs.get("content") if isinstance(logprobs, dict) else logprobs)
    lists, values = logprobs.get("top_logprobs") or [], logprobs["token_logprobs"]
    return [
        Position(
            read_entry(None, text, values[index]),
            [read_entry(None, *pair) for pair in (item_at(lists, index) or {}).items()],
            keyed_by_text=True,
        )
        for index, text in enumerate(logprobs["tokens"])
    ]


def _ranked(positions: Any) -> list[Position]:
    """vLLM's prompt log-probabilities: a map by id for each position, with the prompt's own token first."""
    lists = [
        [read_entry(int(token), item.get("decoded_token"), item["logprob"]) for token, item in position.items()]
        for position in positions or []
        if position
    ]
    return [Position(entries[0], entries[1:]) for entries in lists]
