"""OpenAI's routes and Anthropic's Messages route, which every server imitates and adds to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from holdback.dialects.base import (
    Dialect,
    ListField,
    Probes,
    Route,
    SideRoute,
    Spelling,
    Steering,
    ToolField,
    messages,
    object_schema,
    schemas,
)
from holdback.dialects.client import Fields
from holdback.dialects.replies import Failed, Position, Reply, item_at, read_entry, read_positions, said
from holdback.dialects.transport import Address

_SCHEMAS = schemas(
    "response_format",
    lambda schema: {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
)
_PARTS = [{"type": "text", "text": "a"}, {"type": "prompt_embeds", "data": 1}]


def _function(schema: Fields) -> Fields:
    # Some templates fail on a tool with no description.
    return {"name": "a", "description": "Runs a.", "strict": True, "parameters": schema}


_CHOICES: tuple[Fields, ...] = ({"tool_choice": "required"}, {})
CHAT_TOOL = ToolField(lambda schema: {"tools": [{"type": "function", "function": _function(schema)}]}, _CHOICES)
_RESPONSES_TOOL = ToolField(lambda schema: {"tools": [{"type": "function", **_function(schema)}]}, _CHOICES)


def _tools(texts: Sequence[str]) -> Fields:
    return CHAT_TOOL.spell(object_schema(texts))


def _tools_in_a_message(texts: Sequence[str]) -> Fields:
    """SGLang enforces these too."""
    return {"messages": [{"role": "system", "content": "a", **_tools(texts)}, {"role": "user", "content": "Call a."}]}


COMPLETIONS = Spelling(
    prompt=lambda prompt: {"prompt": prompt},
    length_fields=("max_tokens",),
    top=ListField("logprobs", lambda count: {"logprobs": count}),
    takes_ids=True,
    takes_choices=True,
    batch=lambda prompts: {"prompt": prompts},
    probes=Probes(echoes=tuple(("echo", {"echo": True, "logprobs": k}) for k in (1, 0)), constraints=_SCHEMAS),
    is_shared=True,
)
CHAT = Spelling(
    prompt=messages,
    length_fields=("max_tokens", "max_completion_tokens"),
    top=ListField("top_logprobs", lambda count: {"logprobs": True, "top_logprobs": count}),
    is_chat=True,
    takes_choices=True,
    probes=Probes(
        no_thinking=({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}),
        echoes=(("echo", {"echo": True, "logprobs": True, "top_logprobs": 1}),),
        constraints=_SCHEMAS,
        forced_calls=(
            Steering("tools", "tools", _tools, by_text=True, length=32),
            Steering("tools", "tools in a message", _tools_in_a_message, by_text=True, length=32),
        ),
        tools=(CHAT_TOOL,),
        untried=(("a prompt_embeds content part", {"messages": [{"role": "user", "content": _PARTS}]}),),
    ),
    is_shared=True,
)
RESPONSES = replace(
    CHAT,
    prompt=lambda prompt: {"input": prompt},
    length_fields=("max_output_tokens",),
    top=ListField("top_logprobs", lambda count: {"top_logprobs": count, "include": ["message.output_text.logprobs"]}),
    takes_choices=False,
    probes=Probes(
        helpful=({"store": False},),
        no_thinking=({"reasoning": {"effort": "none"}},),
        tools=(_RESPONSES_TOOL,),
        constraints=schemas(
            "text.format", lambda schema: {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}
        ),
    ),
)


class OpenAi(Dialect):
    name = "OpenAI"
    side_routes = (SideRoute("/v1/embeddings", "embeddings", {"input": "a"}),)

    def routes(self, address: Address) -> Sequence[Route]:
        return [
            *Route(f"{address.api}/completions", (COMPLETIONS,)).and_streamed(),
            *Route(f"{address.api}/chat/completions", (CHAT,)).and_streamed(),
            *Route(f"{address.api}/responses", (RESPONSES,), spare=True).and_streamed(),
        ]

    def read(self, document: Fields, reply: Reply) -> bool:
        if "choices" not in document:
            return _read_response(document, reply)
        reply.count_tokens(document.get("usage"), "prompt_tokens", "completion_tokens")
        reply.answers += len(document["choices"])
        for choice in document["choices"][:1]:
            reply.text += choice.get("text") or said(choice.get("message") or choice.get("delta") or {})
            reply.positions += _positions(choice.get("logprobs"))
            reply.prompt_positions += _ranked(choice.get("prompt_logprobs") or document.get("prompt_logprobs"))
        return bool(document["choices"])


def _read_response(document: Fields, reply: Reply) -> bool:
    """A stream's last event repeats the whole reply, but may leave out the values that came before."""
    kind = str(document.get("type"))
    if kind == "response.failed":
        raise Failed("the reply has status 200 but reports an error")
    if kind.startswith("response.") and kind.endswith("text.delta"):
        reply.text += document["delta"]
        reply.positions += read_positions(document.get("logprobs"))
        return True
    whole = document["response"] if kind in ("response.completed", "response.incomplete") else document
    if whole.get("object") != "response":
        return False
    parts = [part for item in whole["output"] or [] for part in item.get("content") or item.get("summary") or []]
    reply.count_tokens(whole.get("usage"), "input_tokens", "output_tokens")
    reply.text = "".join(part.get("text") or "" for part in parts) or reply.text
    reply.positions = [each for part in parts for each in read_positions(part.get("logprobs"))] or reply.positions
    return True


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


_TOOL = ToolField(
    lambda schema: {"tools": [{"name": "a", "description": "Runs a.", "input_schema": schema}]},
    ({"tool_choice": {"type": "any"}}, {}),
)
_MESSAGES = replace(
    CHAT,
    length_fields=("max_tokens",),
    takes_choices=False,
    probes=Probes(
        no_thinking=({"thinking": {"type": "disabled"}},),
        tools=(_TOOL,),
        constraints=schemas(
            "output_config", lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
        ),
    ),
)


class Anthropic(Dialect):
    name = "Anthropic"

    def routes(self, address: Address) -> Sequence[Route]:
        return Route(f"{address.api}/messages", (_MESSAGES,), spare=True).and_streamed()

    def read(self, document: Fields, reply: Reply) -> bool:
        match document.get("type"):
            case "message":
                blocks = document["content"] or []
            case "message_start":
                document, blocks = document["message"], []
            case "content_block_delta":
                blocks = [document["delta"]]
            case "message_delta":
                # llama.cpp sends nothing before it if the only token is part of a character.
                blocks = []
            case _:
                return False
        reply.count_tokens(document.get("usage"), "input_tokens", "output_tokens")
        reply.text += "".join(block.get("text") or block.get("thinking") or "" for block in blocks)
        return True
