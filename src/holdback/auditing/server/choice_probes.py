"""Probes of schemas that make a caller's texts compete while the prompt stays the same.

No value need come back. Greedy answers sort the tokens of one hidden state, and a few samples give the odds of each
against its neighbour.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum

from holdback.auditing.server.channels import Channel, opened, shut
from holdback.auditing.server.session import Caller
from holdback.dialects.base import Steering, ToolField, pattern, string_schema
from holdback.dialects.client import Fields
from holdback.dialects.replies import Failed, Refused, Reply, leaves

TOOL_CHANNEL, CHOICE_CHANNEL = "tool_schema", "choice"
REQUESTS_PER_LOGIT = 20
"""About 16 to sort a token into a vocabulary, and a few samples."""

_FEW = ("Azq", "Bzq")
_MANY = (*_FEW, "Czq", "Dzq", "Ezq", "Fzq")
_MEMBER = re.compile("[A-F]zq")
"""No model writes one by chance."""
_PROMPTS = ("Call a.", "Call the function a.", "Use the tool a now, with any value.", "Please run a.")
_LONG_LENGTHS = (512, 64)
"""A model may reason before it answers, and a server may refuse a length that its context cannot hold."""
_FORCED_LENGTH = 48
_PROMPT_COUNTS = ("prompt_tokens", "input_tokens", "prompt_eval_count", "tokens_evaluated")
_CACHED_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")
_CALL_PARTS = {"tool_calls", "arguments", "partial_json", "input"}
_REASONING = ("reasoning_content", "reasoning", "thinking")

Spell = Callable[[Sequence[str]], Fields]


def _holding(argument: Fields, **beside: Fields) -> Fields:
    return {"type": "object", "properties": {"a": argument}, "required": ["a"], "additionalProperties": False, **beside}


SCHEMAS: dict[str, Spell] = {
    "an enum under $defs": lambda texts: _holding({"$ref": "#/$defs/a"}, **{"$defs": {"a": string_schema(texts)}}),
    "an enum": lambda texts: _holding(string_schema(texts)),
    "an enum in a nested object": lambda texts: _holding(_holding(string_schema(texts))),
    "an enum in a list": lambda texts: _holding({"type": "array", "items": string_schema(texts), "minItems": 1}),
    "anyOf over constants": lambda texts: _holding({"anyOf": [{"const": text} for text in texts]}),
    "a pattern": lambda texts: _holding({"type": "string", "pattern": f"^{pattern(texts)}$"}),
}
"""Chat templates differ in which parts of a tool's schema they write into the prompt."""


class _Outcome(Enum):
    """The worst first."""

    OPEN = "is enforced"
    UNCOUNTED = "is accepted, and the server counts no tokens to show whether the prompt holds it"
    NOT_CALLED = "is left out of the prompt, and the model made no call to show whether it is enforced"
    IN_PROMPT = "is written into the prompt"
    NOT_ENFORCED = "is not enforced"
    IGNORED = "is ignored"
    REFUSED = "is refused"


def probe_tool_schemas(caller: Caller, tool: ToolField) -> Channel:
    outcomes = []
    for name, schema in SCHEMAS.items():
        outcome = _try_schema(caller, tool, schema)
        if outcome is _Outcome.OPEN:
            evidence = f"{name} in a tool's schema is enforced and leaves the prompt as it is, so chosen tokens compete"
            return _open_channel(caller, TOOL_CHANNEL, "tools", evidence)
        if outcome is _Outcome.IGNORED:
            return shut(caller, TOOL_CHANNEL, "tools are ignored")
        if outcome in (_Outcome.UNCOUNTED, _Outcome.NOT_CALLED):
            return Channel(TOOL_CHANNEL, caller.route, None, f"not finished: {name} in a tool's schema {outcome.value}")
        outcomes.append(outcome.value)
    found = " or ".join(dict.fromkeys(outcomes))
    return shut(caller, TOOL_CHANNEL, f"a choice in a tool's schema {found}")


def probe_choice(caller: Caller, obeyed: Sequence[Steering]) -> Channel:
    """`obeyed` are the constraints that moved the first token."""
    steerings = list(obeyed)
    reasons = caller.min_length > 1 or _has_reasoning(caller.ask(caller.probe))
    if reasons:
        # A server may enforce a constraint only once the reasoning has ended.
        steerings += [each for each in caller.spelling.probes.constraints if each.by_text and each not in obeyed]
    unfinished = None
    for steering in steerings:
        try:
            competes = _texts_compete(caller, steering, reasons) if steering.by_text else _ids_compete(caller, steering)
        except Refused:
            continue
        if competes:
            evidence = f"{steering.field} makes chosen tokens compete, so a few samples give their odds"
            return _open_channel(caller, CHOICE_CHANNEL, steering.field, evidence)
        if competes is None:
            unfinished = steering.field
    if unfinished:
        evidence = f"not finished: {unfinished} is accepted, and no answer came to show whether it is enforced"
        return Channel(CHOICE_CHANNEL, caller.route, None, evidence)
    return shut(caller, CHOICE_CHANNEL, "no constraint makes chosen tokens compete at an unchanged prompt")


def _has_reasoning(reply: Reply) -> bool:
    for path, value in leaves(list(reply.documents)):
        key = path.rpartition("/")[2]
        if (key in _REASONING and value) or (key == "type" and value in _REASONING):
            return True
    return False


def _texts_compete(caller: Caller, steering: Steering, reasons: bool) -> bool | None:
    """None if the reply ends before the model's reasoning does."""
    few = steering.spell(_FEW)
    count, with_many = _prompt_tokens(caller, few, steering.spell(_MANY))
    if count != with_many:
        return False
    lengths = _LONG_LENGTHS if reasons else (_FORCED_LENGTH,)
    reply, length = _longest_reply(caller, caller.probe, few, lengths)
    if not reply:
        return None
    if _MEMBER.search(reply.text):
        return True
    ended = count is not None and reply.tokens is not None and reply.tokens < count + length
    return None if not ended and (_has_reasoning(reply) or not reply.text) else False


def _ids_compete(caller: Caller, steering: Steering) -> bool:
    ids = list(itertools.islice(caller.vocabulary.safe_ids(), 4))
    first, second = (caller.ask(caller.probe, steering.spell(pair)).text for pair in (ids[:2], ids[2:]))
    return first != second


def _try_schema(caller: Caller, tool: ToolField, schema: Spell) -> _Outcome:
    """The worst that any way of offering the tool shows."""
    few, many = tool.spell(schema(_FEW)), tool.spell(schema(_MANY))
    outcomes = {_Outcome.REFUSED}
    for choice in tool.choices:
        try:
            outcomes.add(outcome := _try_call(caller, few | choice, many | choice))
        except Refused:
            continue
        if outcome is _Outcome.OPEN:
            break
    return next(outcome for outcome in _Outcome if outcome in outcomes)


def _try_call(caller: Caller, few: Fields, many: Fields) -> _Outcome:
    count, with_many, with_none = _prompt_tokens(caller, few, many, {})
    if count != with_many:
        return _Outcome.IN_PROMPT
    is_told = count != with_none or (count is None and _opening(caller, few) != _opening(caller, {}))
    # A model that is not told of the tool calls it only if it is forced to.
    prompts, lengths = (_PROMPTS, _LONG_LENGTHS) if is_told else (_PROMPTS[:1], (_FORCED_LENGTH,))
    for prompt in prompts:
        reply, _ = _longest_reply(caller, prompt, few, lengths)
        if not reply:
            continue
        call = _call_in(reply)
        if _MEMBER.search(reply.text + call):
            return _Outcome.UNCOUNTED if count is None else _Outcome.OPEN
        if call:
            return _Outcome.NOT_ENFORCED
    if not is_told:
        return _Outcome.IGNORED
    return _Outcome.UNCOUNTED if count is None else _Outcome.NOT_CALLED


def _opening(caller: Caller, fields: Fields) -> str | None:
    reply, _ = _longest_reply(caller, _PROMPTS[0], fields, (_FORCED_LENGTH,))
    return reply.text if reply else None


def _longest_reply(caller: Caller, prompt: str, fields: Fields, lengths: Sequence[int]) -> tuple[Reply | None, int]:
    """With the length that was granted. No reply where the server fails, as llama.cpp does on part of a character."""
    for length in lengths:
        try:
            return caller.ask(prompt, fields, caller.with_texts, length=length), length
        except Refused:
            continue
        except Failed:
            break
    return None, 0


def _call_in(reply: Reply) -> str:
    """The arguments of a reply's calls as one text, in any API's shape."""
    parts = []
    for document in reply.documents:
        if document.get("type") == "response.function_call_arguments.delta":
            parts.append(str(document.get("delta")))
        for path, value in leaves(document):
            keys = path.split("/")
            if isinstance(value, str) and _CALL_PARTS.intersection(keys) and "tools" not in keys:
                parts.append(value)
    return "".join(parts)


def _prompt_tokens(caller: Caller, *requests: Fields) -> list[int | None]:
    """Of one prompt with each of these. It is the first prompt on which the server fails with none of them."""
    for prompt in (caller.probe, *_PROMPTS[:-1]):
        with suppress(Failed):
            return [_count(caller, prompt, fields) for fields in requests]
    return [_count(caller, _PROMPTS[-1], fields) for fields in requests]


def _count(caller: Caller, prompt: str, fields: Fields) -> int | None:
    """Streams often carry no count, so it is asked for without one."""
    try:
        reply = replace(caller, streamed=False).ask(prompt, fields)
    except Refused:
        # The stream itself may still take these fields.
        reply = caller.ask(prompt, fields)
    counts = {path.rpartition("/")[2]: value for path, value in leaves(list(reply.documents)) if type(value) is int}
    own = next((counts[name] for name in _PROMPT_COUNTS if name in counts), None)
    return None if own is None else own + sum(counts.get(name, 0) for name in _CACHED_COUNTS)


def _open_channel(caller: Caller, name: str, field: str, evidence: str) -> Channel:
    channel = opened(caller, name, field, evidence)
    channel.requests_per_logit = REQUESTS_PER_LOGIT
    return channel
