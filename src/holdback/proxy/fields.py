"""The request fields of OpenAI-style servers, by what they can give away. A field named nowhere here is dropped."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    wanted: str
    fits: Callable[[Any], bool]


def _number(least: float, most: float) -> Rule:
    return Rule(
        f"a number from {least} to {most}", lambda value: type(value) in (int, float) and least <= value <= most
    )


def _whole(least: int, most: int = 2**63 - 1) -> Rule:
    wanted = f"a whole number from {least:,} to {most:,}"
    return Rule(wanted, lambda value: type(value) is int and least <= value <= most)


def _list_of(kinds: tuple[type, ...], value: Any) -> bool:
    return type(value) is list and all(type(item) in kinds for item in value)


def _is_prompt(value: Any) -> bool:
    if type(value) is not list:
        return type(value) is str
    return all(type(item) in (str, int) or _list_of((str, int), item) for item in value)


TEXT = Rule("a string", lambda value: type(value) is str)
SWITCH = Rule("true or false", lambda value: type(value) is bool)
COUNT = _whole(0)
_OBJECTS = Rule("a list of objects", lambda value: _list_of((dict,), value))

_SHARED = {
    "model": TEXT,
    "max_tokens": _whole(-1),
    "n": _whole(1, 128),
    "temperature": _number(0, 2),
    "top_p": _number(0, 1),
    "top_k": _whole(-1),
    "min_p": _number(0, 1),
    "seed": _whole(-(2**63)),
    "stop": Rule("a string or a list of strings", lambda value: type(value) is str or _list_of((str,), value)),
    "stream": SWITCH,
    "user": TEXT,
    "frequency_penalty": _number(-2, 2),
    "presence_penalty": _number(-2, 2),
    "repetition_penalty": _number(0.5, 2),
    "repeat_penalty": _number(0.5, 2),
}
COMPLETION = {**_SHARED, "prompt": Rule("text or token ids, or a list of either", _is_prompt), "echo": SWITCH}
CHAT = {
    **_SHARED,
    "messages": _OBJECTS,
    "max_completion_tokens": _whole(-1),
    "reasoning_effort": TEXT,
    "tools": _OBJECTS,
    "parallel_tool_calls": SWITCH,
}

STEERING: dict[str, Any] = {
    "logit_bias": None,
    "echo": False,
    "tools": [],
    "response_format": {"type": "text"},
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
}
"""Fields that choose which tokens a reply describes, each with its value that does nothing."""

REVEALING = frozenset(
    {
        "n_probs",
        "post_sampling_probs",
        "logprob_token_ids",
        "token_ids_logprob",
        "prompt_logprobs",
        "return_logprob",
        "top_logprobs_num",
        "logprob_start_len",
        "top_n_tokens",
        "decoder_input_details",
        "return_hidden_states",
    }
)
CONSTRAINING = frozenset(
    {
        "grammar",
        "json_schema",
        "regex",
        "ebnf",
        "allowed_token_ids",
        "bad_words",
        "guided_choice",
        "guided_grammar",
        "guided_json",
        "guided_regex",
        "structured_outputs",
        "structural_tag",
        "logits_processors",
        "custom_logit_processor",
        "prompt_embeds",
        "input_embeds",
    }
)
"""Refused, not dropped: a caller who sends one relies on it."""
REBUILT = frozenset({"logprobs", "top_logprobs", "logit_bias", "response_format", "tool_choice", "stream_options"})
CONTROLLED = REBUILT | {*CHAT, *COMPLETION, "options", "parameters", "sampling_params"}
"""The guard decides on these itself, or they hold other fields within them."""
