"""Ollama."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.servers.address import Address
from holdback.servers.client import Fields, Request
from holdback.servers.dialects.base import Dialect, Probes, Route, Spelling, messages, schemas
from holdback.servers.dialects.openai import CHAT
from holdback.servers.replies import Reply, read_positions, said

_GENERATE = Spelling(
    prompt=lambda prompt: {"prompt": prompt, "raw": True, "stream": False},
    length_fields=("num_predict",),
    top=CHAT.top,
    sampling_key="options",
    neutral=({"top_p": 1}, {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
    probes=Probes(constraints=schemas("format", lambda schema: {"format": schema})),
)
_CHAT = replace(_GENERATE, prompt=lambda prompt: {**messages(prompt), "stream": False}, is_chat=True)


class Ollama(Dialect):
    name, owner, page = "Ollama", "library", ("/api/tags", "models")

    def routes(self, address: Address) -> Sequence[Route]:
        return [Route(f"{address.root}/api/generate", (_GENERATE,)), Route(f"{address.root}/api/chat", (_CHAT,))]

    def read(self, document: Fields, reply: Reply) -> bool:
        if "done" not in document:
            return False
        reply.count_tokens(document, "prompt_eval_count", "eval_count")
        reply.text += document.get("response") or said(document.get("message") or document)
        reply.positions += read_positions(document.get("logprobs"))
        return True

    def details(self, address: Address, model: str) -> Request:
        return Request(f"{address.root}/api/show", {"model": model})
