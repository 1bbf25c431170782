"""SGLang."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from holdback.dialects.base import (
    SCORING,
    Dialect,
    ListField,
    Probes,
    Route,
    SideRoute,
    Spelling,
    by_text,
    grammar,
    pattern,
    schemas,
)
from holdback.dialects.client import Fields
from holdback.dialects.replies import Entry, Position, Reply, item_at, read_entry
from holdback.dialects.transport import Address


def _tag(texts: Sequence[str]) -> str:
    return json.dumps({"type": "structural_tag", "format": {"type": "regex", "pattern": pattern(texts)}})


def _for_vertex(body: Fields) -> Fields:
    prompt = {key: body[key] for key in ("text", "input_ids") if key in body}
    return {"instances": [prompt], "parameters": {key: body[key] for key in body if key not in prompt}}


_VALUES = {"return_logprob": True, "return_text_in_logprobs": True}
_NATIVE = Spelling(
    prompt=lambda prompt: {"text" if isinstance(prompt, str) else "input_ids": prompt},
    length_fields=("max_new_tokens",),
    top=ListField("top_logprobs_num", lambda count: {**_VALUES, "top_logprobs_num": count}),
    sampling_key="sampling_params",
    seed_field="sampling_seed",
    names_model=False,
    takes_ids=True,
    takes_choices=True,
    batch=lambda prompts: {"text": prompts},
    probes=Probes(
        chosen=("token_ids_logprob",),
        echoes=(("logprob_start_len", {**_VALUES, "logprob_start_len": 0}),),
        constraints=(
            by_text("regex", pattern, inside="sampling_params"),
            by_text("ebnf", grammar, inside="sampling_params"),
            by_text("structural_tag", _tag, inside="sampling_params"),
            *schemas("json_schema", lambda schema: {"sampling_params": {"json_schema": json.dumps(schema)}}),
        ),
    ),
)


class Sglang(Dialect):
    name, owner, page, goes_first = "SGLang", "sglang", ("/get_model_info", "is_generation"), True
    extras = Probes(constraints=(by_text("regex", pattern), by_text("ebnf", grammar), by_text("structural_tag", _tag)))
    side_routes = (
        SideRoute("/v1/score", "scores", SCORING),
        SideRoute("/encode", "embeddings", {"text": "a"}),
        SideRoute("/get_weights_by_name", "weights_export"),
        SideRoute("/send_weights_to_remote_instance", "weights_export"),
        SideRoute("/update_weights_from_disk", "weights_change"),
        SideRoute("/update_weights_from_tensor", "weights_change"),
        SideRoute("/update_weights_from_distributed", "weights_change"),
        SideRoute("/update_weights_from_ipc", "weights_change"),
        SideRoute("/load_lora_adapter", "weights_change"),
        SideRoute("/load_lora_adapter_from_tensors", "weights_change"),
    )

    def routes(self, address: Address) -> Sequence[Route]:
        vertex = replace(_NATIVE, batch=None, envelope=_for_vertex)
        return [
            *Route(f"{address.root}/generate", (_NATIVE,)).and_streamed(),
            Route(f"{address.root}/vertex_generate", (vertex,), spare=True),
        ]

    def read(self, document: Fields, reply: Reply) -> bool:
        if "predictions" in document:
            return sum(self.read(prediction, reply) for prediction in document["predictions"]) > 0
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
