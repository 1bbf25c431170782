"""Building the request that the server gets, field by field, from the one that the caller sent."""

import re
from dataclasses import dataclass
from typing import Any

from holdback.proxy import fields
from holdback.proxy.policy import GuardPolicy
from holdback.web.asgi import Json, Refusal, bad_field


@dataclass(frozen=True)
class Grant:
    """What a reply may say of each position."""

    listed: int = 0
    """How many of the likeliest tokens to list."""
    ranks: int = 0
    """The sampled token's own value is given if it is among this many. With 0, nothing is given."""


@dataclass(frozen=True)
class Admitted:
    body: Json
    grant: Grant
    dropped: list[str]


def admit(asked: Json, policy: GuardPolicy, *, chat: bool) -> Admitted:
    given = {name: value for name, value in asked.items() if value is not None}
    rules = fields.CHAT if chat else fields.COMPLETION
    body, dropped = {}, []
    for name, value in given.items():
        if name in rules:
            body[name] = _checked(name, value, rules[name])
        elif name in policy.allow_field:
            body[name] = value
        elif value and name in fields.REVEALING | fields.CONSTRAINING:
            raise _not_allowed(name, f"{name} is not allowed here. Leave it out.")
        elif name not in fields.REBUILT:
            dropped.append(name)
    if bias := given.get("logit_bias"):
        body["logit_bias"] = _bias(bias, policy)
    if "response_format" in given:
        body["response_format"] = _response_format(given["response_format"], policy)
    if chat and "tool_choice" in given:
        body["tool_choice"] = _tool_choice(given["tool_choice"], policy)
    if isinstance(options := given.get("stream_options"), dict):
        body["stream_options"] = {"include_usage": options.get("include_usage") is True}

    grant = _grant(given, policy, chat=chat)
    if grant.ranks:
        for name, idle in fields.STEERING.items():
            if body.get(name, idle) != idle:
                raise _not_allowed(name, f"{name} is not allowed together with logprobs. Leave one out.")
        # One more than is shown: see `logprobs.LogprobFilter._ranked`.
        body |= {"logprobs": True, "top_logprobs": grant.ranks + 1} if chat else {"logprobs": grant.ranks + 1}
    return Admitted(body, grant, dropped)


def _grant(given: Json, policy: GuardPolicy, *, chat: bool) -> Grant:
    if chat:
        if not _checked("logprobs", given.get("logprobs", False), fields.SWITCH):
            if given.get("top_logprobs"):
                raise bad_field("logprobs", "true when top_logprobs is given")
            return Grant()
        count = _checked("top_logprobs", given.get("top_logprobs", 0), fields.COUNT)
    elif given.get("logprobs", False) is False:
        return Grant()
    else:
        count = _checked("logprobs", given["logprobs"], fields.COUNT)
    listed = min(count, policy.top_logprobs)
    return Grant(listed, listed or policy.top_logprobs)


def _bias(bias: Any, policy: GuardPolicy) -> Json:
    if not policy.bias_tokens:
        raise _not_allowed("logit_bias", "logit_bias is not allowed here. Leave it out.")
    limit = policy.bias_limit
    # llama.cpp reads any other key as text and biases each of its tokens, and adds up "7" and "07".
    if not (
        isinstance(bias, dict)
        and len(bias) <= policy.bias_tokens
        and all(re.fullmatch(r"0|[1-9][0-9]{0,8}", token) for token in bias)
        and all(type(value) in (int, float) and abs(value) <= limit for value in bias.values())
    ):
        raise bad_field("logit_bias", f"a map of at most {policy.bias_tokens} token ids to numbers within ±{limit:g}")
    return bias


def _response_format(value: Any, policy: GuardPolicy) -> Json:
    if value in ({"type": "text"}, {"type": "json_object"}):
        return dict(value)
    if not policy.allow_schemas:
        raise _not_allowed("response_format", "A schema is not allowed here. Use the type text or json_object alone.")
    if not isinstance(value, dict) or value.get("type") not in ("json_object", "json_schema"):
        raise bad_field("response_format", "of the type text, json_object or json_schema")
    return {name: value[name] for name in ("type", "schema", "json_schema") if name in value}


def _tool_choice(value: Any, policy: GuardPolicy) -> Any:
    if value not in ("auto", "none") and not policy.allow_schemas:
        raise _not_allowed("tool_choice", "Forcing a tool call is not allowed here. Use auto or none.")
    return value


def _checked(name: str, value: Any, rule: fields.Rule) -> Any:
    if not rule.fits(value):
        raise bad_field(name, rule.wanted)
    return value


def _not_allowed(name: str, message: str) -> Refusal:
    return Refusal(400, "field_not_allowed", message, name)
