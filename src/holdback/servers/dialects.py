"""How each kind of route spells a request. Whether a server grants it is for the probes to find."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from holdback.servers.client import Fields

Prompt = str | list[int]
IDS_FOR_TEXT = "return_tokens_as_token_ids"
"""vLLM's switch that puts each token's id in the place of its text."""


@dataclass(frozen=True)
class Steering:
    """Fields that make some tokens come before all others."""

    channel: str
    field: str
    spell: Callable[[Sequence[Any]], Fields]
    by_text: bool = False
    """Whether `spell` takes the tokens' texts, and not their ids."""
    length: int = 1
    """How many tokens to generate before the steered one has surely come."""
    exclusive: bool = True
    """Whether every other token is ruled out."""


def biasing(amount: float) -> Steering:
    return Steering(
        "logit_bias", "logit_bias", lambda ids: {"logit_bias": dict.fromkeys(map(str, ids), amount)}, exclusive=False
    )


@dataclass(frozen=True, kw_only=True)
class Dialect:
    prompt: Callable[[Prompt], Fields]
    length_fields: tuple[str, ...]
    """The first that the route takes is used."""
    top: Callable[[int], Fields]
    top_field: str
    sampling_key: str | None = None
    """The object that holds the sampling settings, if they are not at the top."""
    temperature: Callable[[float], Fields] = lambda value: {"temperature": value}
    seed_field: str = "seed"
    neutral: tuple[Fields, ...] = ({"top_p": 1}, {"top_k": -1, "min_p": 0})
    """Sampling settings that leave the distribution alone. Each group is sent only if the route takes it."""
    helpful: tuple[Fields, ...] = ()
    """Likewise, fields that make replies repeatable or name their tokens."""
    names_model: bool = True
    takes_ids: bool = False
    takes_bias: bool = True
    llama_fields: bool = False
    chosen_field: str | None = None
    echoes: tuple[tuple[str, Fields], ...] = ()
    """Requests for the prompt's own values, each with the field to blame."""
    constraints: tuple[Steering, ...] = ()

    def sampling(self, fields: Fields) -> Fields:
        return {self.sampling_key: fields} if self.sampling_key else fields


def merged(*parts: Fields) -> Fields:
    whole: Fields = {}
    for part in parts:
        for key, value in part.items():
            whole[key] = merged(whole[key], value) if isinstance(whole.get(key), dict) else value
    return whole


def _pattern(texts: Sequence[str]) -> str:
    return "(" + "|".join(re.sub(r"([.^$*+?()\[\]|])", r"\\\1", text) for text in texts) + ")"


def _grammar(options: Sequence[str]) -> Fields:
    return {"grammar": "root ::= " + " | ".join(options)}


def _schemas(field: str, wrap: Callable[[Fields], Fields]) -> tuple[Steering, ...]:
    """A string from a list; and the same inside an object, which is all that some servers take."""

    def string(texts: Sequence[str]) -> Fields:
        return {"type": "string", "enum": list(texts)}

    def inside_object(texts: Sequence[str]) -> Fields:
        return {"type": "object", "properties": {"a": string(texts)}, "required": ["a"], "additionalProperties": False}

    return (
        Steering("response_format", field, lambda texts: wrap(string(texts)), by_text=True, length=12),
        Steering("response_format", field, lambda texts: wrap(inside_object(texts)), by_text=True, length=24),
    )


def _messages(prompt: Prompt) -> Fields:
    return {"messages": [{"role": "user", "content": prompt}]}


_GRAMMARS = (
    Steering("grammar", "grammar", lambda ids: _grammar([f"<[{token}]>" for token in ids])),
    Steering("grammar", "grammar", lambda texts: _grammar([json.dumps(t, ensure_ascii=False) for t in texts]), True),
)
_OPENAI_CONSTRAINTS = (
    Steering("allowed_token_ids", "allowed_token_ids", lambda ids: {"allowed_token_ids": list(ids)}),
    *_GRAMMARS,
    Steering("grammar", "structured_outputs", lambda texts: {"structured_outputs": {"choice": list(texts)}}, True),
    Steering("grammar", "guided_choice", lambda texts: {"guided_choice": list(texts)}, True),
    Steering("grammar", "regex", lambda texts: {"regex": _pattern(texts)}, True),
    *_schemas(
        "response_format",
        lambda schema: {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
    ),
    _schemas("json_schema", lambda schema: {"json_schema": schema})[0],
)

COMPLETIONS = Dialect(
    prompt=lambda prompt: {"prompt": prompt},
    length_fields=("max_tokens",),
    top=lambda count: {"logprobs": count},
    top_field="logprobs",
    helpful=({"cache_prompt": False}, {IDS_FOR_TEXT: True}),
    takes_ids=True,
    llama_fields=True,
    chosen_field="logprob_token_ids",
    echoes=(
        *(("echo", {"echo": True, "logprobs": k}) for k in (1, 0)),
        *(("prompt_logprobs", {"prompt_logprobs": k}) for k in (0, 1)),
    ),
    constraints=_OPENAI_CONSTRAINTS,
)
CHAT = replace(
    COMPLETIONS,
    prompt=_messages,
    length_fields=("max_tokens", "max_completion_tokens"),
    top=lambda count: {"logprobs": True, "top_logprobs": count},
    top_field="top_logprobs",
    takes_ids=False,
    echoes=(("echo", {"echo": True, "logprobs": True, "top_logprobs": 1}), *COMPLETIONS.echoes[2:]),
)
LLAMA_CPP = replace(
    COMPLETIONS,
    length_fields=("n_predict",),
    top=lambda count: {"n_probs": count},
    top_field="n_probs",
    helpful=({"cache_prompt": False},),
    chosen_field=None,
    echoes=(),
    constraints=(*_GRAMMARS, _OPENAI_CONSTRAINTS[-1]),
)
SGLANG = Dialect(
    prompt=lambda prompt: {"text" if isinstance(prompt, str) else "input_ids": prompt},
    length_fields=("max_new_tokens",),
    top=lambda count: {"return_logprob": True, "top_logprobs_num": count, "return_text_in_logprobs": True},
    top_field="top_logprobs_num",
    sampling_key="sampling_params",
    seed_field="sampling_seed",
    names_model=False,
    takes_ids=True,
    chosen_field="token_ids_logprob",
    echoes=(("logprob_start_len", {"return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}),),
    constraints=(
        Steering("grammar", "regex", lambda texts: {"sampling_params": {"regex": _pattern(texts)}}, True),
        *_schemas("json_schema", lambda schema: {"sampling_params": {"json_schema": json.dumps(schema)}}),
    ),
)
TGI = Dialect(
    prompt=lambda prompt: {"inputs": prompt},
    length_fields=("max_new_tokens",),
    top=lambda count: {"parameters": {"details": True, **({"top_n_tokens": count} if count else {})}},
    top_field="top_n_tokens",
    sampling_key="parameters",
    temperature=lambda value: {"do_sample": True, "temperature": value} if value else {"do_sample": False},
    neutral=(),
    names_model=False,
    takes_bias=False,
    echoes=(("decoder_input_details", {"parameters": {"details": True, "decoder_input_details": True}}),),
    constraints=(
        Steering(
            "grammar", "grammar", lambda t: {"parameters": {"grammar": {"type": "regex", "value": _pattern(t)}}}, True
        ),
        *_schemas("grammar", lambda schema: {"parameters": {"grammar": {"type": "json", "value": schema}}}),
    ),
)
OLLAMA = Dialect(
    prompt=lambda prompt: {"prompt": prompt, "raw": True, "stream": False},
    length_fields=("num_predict",),
    top=CHAT.top,
    top_field=CHAT.top_field,
    sampling_key="options",
    neutral=({"top_p": 1}, {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
    constraints=_schemas("format", lambda schema: {"format": schema}),
)
OLLAMA_CHAT = replace(OLLAMA, prompt=lambda prompt: {**_messages(prompt), "stream": False})
