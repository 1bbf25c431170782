"""llama.cpp's server, and Ollama, which is built on it."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.dialects.base import (
    Dialect,
    ListField,
    Probes,
    Route,
    SideRoute,
    Spelling,
    Steering,
    by_text,
    grammar,
    messages,
    schemas,
)
from holdback.dialects.client import Fields, Request
from holdback.dialects.openai import CHAT, CHAT_TOOL, COMPLETIONS, RESPONSES
from holdback.dialects.replies import Reply, read_positions, said
from holdback.dialects.transport import Address

_N_PROBS = ListField("n_probs", lambda count: {"n_probs": count})
_PROBES = Probes(
    helpful=({"cache_prompt": False},),
    # An empty list of samplers leaves only the bias.
    post_sampling=({"post_sampling_probs": True, "samplers": []}, {"post_sampling_probs": True}),
    constraints=(
        Steering("grammar", "grammar", lambda ids: {"grammar": "root ::= " + " | ".join(f"<[{i}]>" for i in ids)}),
        by_text("grammar", grammar),
        schemas("json_schema", lambda schema: {"json_schema": schema})[0],
    ),
)
_NATIVE = replace(COMPLETIONS, length_fields=("n_predict",), top=_N_PROBS, probes=_PROBES, is_shared=False)
_INFILL = replace(_NATIVE, prompt=lambda text: {"input_prefix": text, "input_suffix": ""}, takes_ids=False, batch=None)
HIGH_SEEDS = (2180022, 5113050)
"""Of std::mt19937, as a double."""


class LlamaCpp(Dialect):
    name, owner, page = "llama.cpp", "llamacpp", ("/props", "default_generation_settings")
    extras = replace(_PROBES, lists=(_N_PROBS,))
    side_routes = tuple(SideRoute(path, "embeddings", {"content": "a"}) for path in ("/embedding", "/embeddings"))
    high_seeds = (HIGH_SEEDS,)

    def routes(self, address: Address) -> Sequence[Route]:
        return [
            *Route(f"{address.root}/completion", (_NATIVE,)).and_streamed(),
            Route(f"{address.root}/completions", (_NATIVE,), spare=True),
            Route(f"{address.root}/chat/completions", (CHAT,), spare=True),
            Route(f"{address.root}/responses", (RESPONSES,), spare=True),
            Route(f"{address.root}/infill", (_INFILL,), spare=True),
        ]

    def read(self, document: Fields, reply: Reply) -> bool:
        if not isinstance(document.get("content"), str):
            return False
        reply.count_tokens(document, "tokens_evaluated", "tokens_predicted")
        reply.answers += 1
        reply.text += document["content"]
        reply.positions += read_positions(document.get("completion_probabilities"))
        return True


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
