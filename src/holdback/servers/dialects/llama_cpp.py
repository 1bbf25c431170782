"""llama.cpp's server."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.servers.address import Address
from holdback.servers.client import Fields
from holdback.servers.dialects.base import (
    Dialect,
    ListField,
    Probes,
    Route,
    SideRoute,
    Steering,
    by_text,
    grammar,
    schemas,
)
from holdback.servers.dialects.openai import CHAT, COMPLETIONS, RESPONSES
from holdback.servers.replies import Reply, read_positions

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
