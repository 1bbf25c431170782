"""vLLM."""

from collections.abc import Sequence
from types import MappingProxyType

from holdback.servers.address import Address
from holdback.servers.dialects.base import HARMLESS_CAP, Dialect, Probes, Route, Steering, by_text
from holdback.servers.dialects.openai import CHAT, COMPLETIONS

IDS_FOR_TEXT = "return_tokens_as_token_ids"
"""The switch that puts each token's id in the place of its text."""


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
        ),
    )
    fixes = MappingProxyType({"top_k": f"Start vLLM with --max-logprobs {HARMLESS_CAP} or less."})

    def routes(self, address: Address) -> Sequence[Route]:
        return [Route(f"{address.root}/invocations", (COMPLETIONS, CHAT), spare=True)]
