"""Anthropic's Messages route, which llama.cpp, vLLM, SGLang and Ollama imitate."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.servers.address import Address
from holdback.servers.client import Fields
from holdback.servers.dialects.base import Dialect, Probes, Route, ToolField, schemas
from holdback.servers.dialects.openai import CHAT
from holdback.servers.replies import Reply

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
