"""vLLM."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

from holdback.dialects.base import (
    HARMLESS_CAP,
    SCORING,
    Dialect,
    Probes,
    Route,
    SideRoute,
    Steering,
    by_text,
    grammar,
    messages,
    pattern,
    schemas,
)
from holdback.dialects.openai import CHAT, COMPLETIONS
from holdback.dialects.transport import Address

IDS_FOR_TEXT = "return_tokens_as_token_ids"
"""The switch that puts each token's id in the place of its text."""
_BATCH = replace(
    CHAT,
    prompt=lambda prompt: {"messages": [messages(prompt)["messages"]]},
    batch=lambda prompts: {"messages": [messages(prompt)["messages"] for prompt in prompts]},
    probes=replace(CHAT.probes, forced_calls=(), untried=()),
)


class Vllm(Dialect):
    name, owner = "vLLM", "vllm"
    extras = Probes(
        helpful=({IDS_FOR_TEXT: True},),
        chosen=("logprob_token_ids",),
        echoes=tuple(("prompt_logprobs", {"prompt_logprobs": count}) for count in (0, 1)),
        constraints=(
            Steering("allowed_token_ids", "allowed_token_ids", lambda ids: {"allowed_token_ids": list(ids)}),
            by_text("structured_outputs", lambda texts: {"choice": list(texts)}),
            by_text("guided_choice", list),
            by_text("guided_regex", pattern),
            by_text("guided_grammar", grammar),
            schemas("guided_json", lambda schema: {"guided_json": schema})[0],
        ),
        bans=("bad_words",),
    )
    side_routes = (
        SideRoute("/generative_scoring", "scores", SCORING),
        SideRoute("/pooling", "embeddings", {"input": "a"}),
        SideRoute("/inference/v1/generate", "unprobed_route"),
        SideRoute("/cohere/v2/chat", "unprobed_route"),
        SideRoute("/v1/decisions", "unprobed_route"),
        SideRoute("/collective_rpc", "weights_export"),
        SideRoute("/update_weights", "weights_change"),
        SideRoute("/v1/load_lora_adapter", "weights_change"),
    )
    fixes = MappingProxyType({"top_k": f"Start vLLM with --max-logprobs {HARMLESS_CAP} or less."})

    def routes(self, address: Address) -> Sequence[Route]:
        return [
            Route(f"{address.root}/invocations", (COMPLETIONS, CHAT), spare=True),
            Route(f"{address.api}/chat/completions/batch", (_BATCH,), spare=True),
        ]
