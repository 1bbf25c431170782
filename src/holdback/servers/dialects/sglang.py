"""SGLang."""

import json
from collections.abc import Sequence
from typing import Any

from holdback.servers.address import Address
from holdback.servers.client import Fields
from holdback.servers.dialects.base import Dialect, ListField, Probes, Route, Spelling, by_text, pattern, schemas
from holdback.servers.replies import Entry, Position, Reply, item_at, read_entry

_VALUES = {"return_logprob": True, "return_text_in_logprobs": True}
_NATIVE = Spelling(
    prompt=lambda prompt: {"text" if isinstance(prompt, str) else "input_ids": prompt},
    length_fields=("max_new_tokens",),
    top=ListField("top_logprobs_num", lambda count: {**_VALUES, "top_logprobs_num": count}),
    sampling_key="sampling_params",
    seed_field="sampling_seed",
    names_model=False,
    takes_ids=True,
    probes=Probes(
        chosen=("token_ids_logprob",),
        echoes=(("logprob_start_len", {**_VALUES, "logprob_start_len": 0}),),
        constraints=(
            by_text("regex", pattern, inside="sampling_params"),
            *schemas("json_schema", lambda schema: {"sampling_params": {"json_schema": json.dumps(schema)}}),
        ),
    ),
)


class Sglang(Dialect):
    name, owner, page, goes_first = "SGLang", "sglang", ("/get_model_info", "is_generation"), True
    extras = Probes(constraints=(by_text("regex", pattern),))

    def routes(self, address: Address) -> Sequence[Route]:
        return [Route(f"{address.root}/generate", (_NATIVE,))]

    def read(self, document: Fields, reply: Reply) -> bool:
        if "meta_info" not in document:
            return False
        reply.count_tokens(meta := document["meta_info"], "prompt_tokens", "completion_tokens")
        reply.answers += 1
        reply.text += document["text"]
        reply.positions += _positions(meta, "output")
        reply.prompt_positions += _positions(meta, "input")
        return True


def _positions(meta: Fields, side: str) -> list[Position]:
    def entry(triple: list[Any]) -> Entry:
        return read_entry(triple[1], triple[2] if len(triple) > 2 else None, triple[0])

    lists = [meta.get(f"{side}_{kind}_logprobs") or [] for kind in ("top", "token_ids")]
    return [
        Position(entry(own), [entry(triple) for kind in lists for triple in item_at(kind, index)])
        for index, own in enumerate(meta.get(f"{side}_token_logprobs") or [])
    ]
