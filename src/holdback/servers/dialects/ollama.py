"""Ollama."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.servers.address import Address
from holdback.servers.client import Fields, Request
from holdback.servers.dialects.base import Dialect, Probes, Route, SideRoute, Spelling, messages, schemas
from holdback.servers.dialects.llama_cpp import HIGH_SEEDS
from holdback.servers.dialects.openai import CHAT, CHAT_TOOL
from holdback.servers.replies import Reply, read_positions, said

_GENERATE = Spelling(
    prompt=lambda prompt: {"prompt": prompt, "raw": True, "stream": False},
    length_fields=("num_predict",),
    top=CHAT.top,
    sampling_key="options",
    neutral=({"top_p": 1}, {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
    probes=Probes(no_thinking=({"think": False},), constraints=schemas("format", lambda schema: {"format": schema})),
)
_CHAT = replace(
    _GENERATE,
    prompt=lambda prompt: {**messages(prompt), "stream": False},
    is_chat=True,
    probes=_GENERATE.probes + Probes(tools=(CHAT_TOOL._replace(choices=({},)),)),
)


class Ollama(Dialect):
    name, owner, page = "Ollama", "library", ("/api/tags", "models")
    side_routes = (
        SideRoute("/api/embed", "embeddings", {"input": "a"}),
        SideRoute("/api/embeddings", "embeddings", {"prompt": "a"}),
        SideRoute("/api/push", "weights_export"),
        *(SideRoute(f"/api/{verb}", "weights_change") for verb in ("copy", "create", "delete", "pull")),
    )
    # One of its engines samples with llama.cpp, and the other with Go's PCG.
    high_seeds = (HIGH_SEEDS, (1547099, 4492042))

    def routes(self, address: Address) -> Sequence[Route]:
        return [
            *Route(f"{address.root}/api/generate", (_GENERATE,)).and_streamed(),
            *Route(f"{address.root}/api/chat", (_CHAT,)).and_streamed(),
        ]

    def read(self, document: Fields, reply: Reply) -> bool:
        if "done" not in document:
            return False
        reply.count_tokens(document, "prompt_eval_count", "eval_count")
        reply.text += document.get("response") or said(document.get("message") or document)
        reply.positions += read_positions(document.get("logprobs"))
        return True

    def details(self, address: Address, model: str) -> Request:
        return Request(f"{address.root}/api/show", {"model": model})
