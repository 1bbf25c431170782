"""Every server's replies in one form. They are told apart by their shape, never by the route."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from holdback.servers.failures import Failed, Unanswered

_SENTINEL = -9999
_MOST_TOKENS = 2**24
_FLOAT32_MINIMUM = -3e38
_LEAST_NORMAL_LOGPROB = -87.3
"""Below this a float32 probability has lost digits."""
_REPLACEMENT = "\ufffd".encode()
_LOOKS_LIKE_VALUES = re.compile(r"prob|logit|top_tokens")
_ECHOED_SETTINGS = ("generation_settings",)


class Entry(NamedTuple):
    id: int | None
    name: bytes | None
    """None where the text does not say which token it is."""
    logprob: float | None
    """None where the server gave a sentinel or nothing."""
    has_text: bool = True


@dataclass(frozen=True)
class Step:
    """One position: the token that stands there, and the others that are listed for it."""

    own: Entry
    listed: Sequence[Entry] = ()
    keyed_by_text: bool = False
    """Whether the list came as a map, in which tokens of the same text merge."""


@dataclass
class Reply:
    text: str = ""
    steps: list[Step] = field(default_factory=list)
    prompt_steps: list[Step] = field(default_factory=list)
    tokens: int | None = None
    """Those of the prompt and of the answer, as the server bills them."""
    model: str | None = None
    post_sampling: bool = False
    """Whether the values are llama.cpp's probabilities after its samplers."""
    fillers: int = 0
    """Steps that were dropped because their zeros were never computed."""

    @property
    def has_values(self) -> bool:
        return any(entry.logprob is not None for step in self.steps[:1] for entry in (step.own, *step.listed))


def read_reply(body: bytes) -> Reply:
    reply = Reply(post_sampling=b'"top_probs"' in body)
    try:
        documents = list(_documents(body))
        if not sum(_read_part(document, reply) for document in documents):
            raise Unanswered("the reply is JSON of an unknown shape")
        if not reply.steps and not reply.prompt_steps and _holds_values(documents):
            raise Unanswered("the reply seems to hold probabilities, in an unknown shape")
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise Unanswered("the reply is JSON of an unknown shape") from error
    # Speculative decoding gives later tokens a zero and no list.
    real = [step for step in reply.steps[1:] if step.listed or step.own.logprob != 0 or not reply.steps[0].listed]
    reply.fillers = len(reply.steps[1:]) - len(real)
    reply.steps[1:] = real
    return reply


def read_json(body: bytes) -> Any:
    try:
        return json.loads(body.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError) as error:
        is_page = body.lstrip().startswith(b"<")
        raise Unanswered("the reply is a web page, not JSON" if is_page else "the reply is not JSON") from error


def _documents(body: bytes) -> Iterator[Any]:
    if body.lstrip().startswith((b"data:", b"event:", b":")):
        events = (line[5:].strip() for line in body.splitlines() if line.startswith(b"data:"))
        yield from (read_json(event) for event in events if event != b"[DONE]")
    else:
        document = read_json(body)
        yield from document if isinstance(document, list) else [document]


def _read_part(document: dict[str, Any], reply: Reply) -> bool:
    if document.get("error"):
        raise Failed("the reply has status 200 but reports an error")
    if isinstance(document.get("model"), str):
        reply.model = document["model"]
    usage = document.get("usage") or document.get("meta_info") or document
    for asked, made in (
        ("prompt_tokens", "completion_tokens"),
        ("tokens_evaluated", "tokens_predicted"),
        ("prompt_eval_count", "eval_count"),
    ):
        if type(usage.get(asked)) is int and 0 <= usage[asked] < 2**31:
            reply.tokens = usage[asked] + int(usage.get(made) or 0)
    if "choices" in document:
        for choice in document["choices"][:1]:
            reply.text += choice.get("text") or _said(choice.get("message") or choice.get("delta") or {})
            reply.steps += _openai_steps(choice.get("logprobs"))
            reply.prompt_steps += _ranked_steps(choice.get("prompt_logprobs") or document.get("prompt_logprobs"))
        return bool(document["choices"])
    if "meta_info" in document:
        reply.text += document["text"]
        reply.steps += _sglang_steps(document["meta_info"], "output")
        reply.prompt_steps += _sglang_steps(document["meta_info"], "input")
    elif "generated_text" in document:
        details = document.get("details") or {}
        reply.text += document["generated_text"]
        lists = details.get("top_tokens") or []
        reply.steps += [_step(own, _at(lists, index)) for index, own in enumerate(details.get("tokens") or [])]
        reply.prompt_steps += [_step(own, []) for own in details.get("prefill") or []]
    elif "done" in document:
        reply.text += document.get("response") or _said(document.get("message") or document)
        reply.steps += _openai_steps(document.get("logprobs"))
    elif "content" in document:
        reply.text += document["content"]
        reply.steps += _openai_steps(document.get("completion_probabilities"))
    else:
        return False
    return True


def _said(message: dict[str, Any]) -> str:
    return "".join(message.get(key) or "" for key in ("reasoning_content", "reasoning", "thinking", "content"))


def _openai_steps(logprobs: Any) -> list[Step]:
    if isinstance(logprobs, dict) and logprobs.get("tokens"):
        lists, values = logprobs.get("top_logprobs") or [], logprobs["token_logprobs"]
        return [
            Step(
                _entry(None, text, values[index]),
                [_entry(None, *pair) for pair in (_at(lists, index) or {}).items()],
                keyed_by_text=True,
            )
            for index, text in enumerate(logprobs["tokens"])
        ]
    content = logprobs.get("content") if isinstance(logprobs, dict) else logprobs
    return [_step(own, own.get("top_logprobs") or own.get("top_probs") or []) for own in content or []]


def _ranked_steps(positions: Any) -> list[Step]:
    """vLLM's prompt log-probabilities: a map by id for each position, with the prompt's own token first."""
    lists = [
        [_entry(int(token), item.get("decoded_token"), item["logprob"]) for token, item in position.items()]
        for position in positions or []
        if position
    ]
    return [Step(entries[0], entries[1:]) for entries in lists]


def _sglang_steps(meta: dict[str, Any], side: str) -> list[Step]:
    def entry(triple: list[Any]) -> Entry:
        return _entry(triple[1], triple[2] if len(triple) > 2 else None, triple[0])

    lists = [meta.get(f"{side}_{kind}_logprobs") or [] for kind in ("top", "token_ids")]
    return [
        Step(entry(own), [entry(triple) for kind in lists for triple in _at(kind, index)])
        for index, own in enumerate(meta.get(f"{side}_token_logprobs") or [])
    ]


def _step(own: dict[str, Any], listed: list[dict[str, Any]]) -> Step:
    # llama.cpp takes the logarithm of a float32 probability, and marks those that reach zero.
    underflowed = bool(listed) and (listed[-1].get("logprob") or 0) < _FLOAT32_MINIMUM
    least = _LEAST_NORMAL_LOGPROB if underflowed else _SENTINEL
    return Step(_item(own, least), [_item(item, least) for item in listed])


def _item(item: dict[str, Any], least: float) -> Entry:
    if "prob" in item:
        value, least = math.log(item["prob"]) if item["prob"] else None, _LEAST_NORMAL_LOGPROB
    else:
        value = item["logprob"]
    text = item["token"] if "token" in item else item.get("text")
    if (raw := item.get("bytes")) and not str(text).startswith("token_id:"):
        text = bytes(iter(raw))
    return _entry(item.get("id"), text, value, least)


def _entry(token: int | None, text: str | bytes | None, value: float | None, least: float = _SENTINEL) -> Entry:
    if isinstance(text, str):
        if text.startswith("token_id:"):
            token, text = int(text[9:]), None
        else:
            text = text.encode(errors="surrogatepass")
    if token is not None and (type(token) is not int or not 0 <= token < _MOST_TOKENS):
        raise ValueError("not a token id")
    name = text if text and _REPLACEMENT not in text else None
    return Entry(
        token, name, float(value) if value is not None and least < value < math.inf else None, text is not None
    )


def _at(items: list[Any], index: int) -> Any:
    return (items[index] if index < len(items) else None) or []


def _holds_values(node: Any, suspect: bool = False) -> bool:
    if isinstance(node, dict):
        return any(
            _holds_values(value, suspect or bool(_LOOKS_LIKE_VALUES.search(key)))
            for key, value in node.items()
            if key not in _ECHOED_SETTINGS
        )
    if isinstance(node, list):
        return any(_holds_values(value, suspect) for value in node)
    return suspect and isinstance(node, float | str) and node != ""
