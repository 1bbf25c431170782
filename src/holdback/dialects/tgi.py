"""Hugging Face's Text Generation Inference."""

from collections.abc import Sequence
from types import MappingProxyType

from holdback.dialects.base import (
    HARMLESS_CAP,
    Dialect,
    ListField,
    Probes,
    Route,
    SideRoute,
    Spelling,
    by_text,
    pattern,
    schemas,
)
from holdback.dialects.client import Fields
from holdback.dialects.replies import Reply, item_at, read_position
from holdback.dialects.transport import Address

_NATIVE = Spelling(
    prompt=lambda prompt: {"inputs": prompt},
    length_fields=("max_new_tokens",),
    top=ListField(
        "top_n_tokens", lambda count: {"parameters": {"details": True, **({"top_n_tokens": count} if count else {})}}
    ),
    sampling_key="parameters",
    temperature=lambda value: {"do_sample": True, "temperature": value} if value else {"do_sample": False},
    neutral=(),
    names_model=False,
    takes_bias=False,
    probes=Probes(
        echoes=(("decoder_input_details", {"parameters": {"details": True, "decoder_input_details": True}}),),
        constraints=(
            by_text("grammar", lambda texts: {"type": "regex", "value": pattern(texts)}, inside="parameters"),
            *schemas("grammar", lambda schema: {"parameters": {"grammar": {"type": "json", "value": schema}}}),
        ),
    ),
)


class Tgi(Dialect):
    name, page, goes_first = "TGI", ("/info", "max_concurrent_requests"), True
    extras = Probes(
        constraints=schemas("response_format", lambda schema: {"response_format": {"type": "json", "value": schema}})[
            1:
        ]
    )
    side_routes = (SideRoute("/vertex", "unprobed_route"),)
    fixes = MappingProxyType(
        {
            "top_k": f"Start TGI with --max-top-n-tokens {HARMLESS_CAP} or less.",
            "prompt_logprobs": "Start TGI without --enable-prefill-logprobs.",
        }
    )

    def routes(self, address: Address) -> Sequence[Route]:
        return [
            Route(f"{address.root}/generate", (_NATIVE,)),
            Route(f"{address.root}/generate_stream", (_NATIVE,), streamed=True, spare=True),
            *Route(f"{address.root}/", (_NATIVE,), spare=True).and_streamed(),
        ]

    def read(self, document: Fields, reply: Reply) -> bool:
        if "generated_text" not in document:
            return False
        if token := document.get("token"):
            reply.text += token["text"]
            reply.positions.append(read_position(token, document.get("top_tokens") or []))
            return True
        details = document.get("details") or {}
        lists, tokens = details.get("top_tokens") or [], details.get("tokens") or []
        reply.text += document["generated_text"]
        reply.positions += [read_position(own, item_at(lists, index)) for index, own in enumerate(tokens)]
        reply.prompt_positions += [read_position(own, []) for own in details.get("prefill") or []]
        return True
