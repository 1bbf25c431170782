"""Counting tokens without a tokenizer, for where the server's count comes too late, is missing, or is too low.

A token is at least one byte of text, so bytes bound a count from above.
"""

import json
from collections.abc import Iterator
from typing import Any

from holdback.guarding.asgi import Json
from holdback.guarding.routes import Api, GuardedRoute

MEDIA_TOKENS = 8192
"""What a picture, a sound or a file is taken to cost until the server has counted it."""
_MESSAGE_TOKENS = 32
"""For the markup around a text that the server makes into a message."""
_MEDIA = ("image", "image_url", "input_image", "video_url", "audio_url", "input_audio", "file", "input_file")
_NOT_READ = frozenset(
    "model options stream_options stop stop_sequences stop_token_ids logit_bias lora lora_path user metadata include "  # noqa: SIM905
    "safety_identifier cache_salt prompt_cache_key keep_alive encoding_format".split()
)
"""Fields that are no part of a prompt. A template may show any other."""
_READ = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "prompt_eval_count")
_WRITTEN = ("completion_tokens", "output_tokens", "eval_count")
_TEXTS = frozenset(
    "text content delta response reasoning reasoning_content thinking refusal name partial_json".split()  # noqa: SIM905
)
_ARGUMENTS = ("arguments", "input")
_NESTED = (list, dict)
_LONGEST_MEAN_TOKEN = 16
"""In bytes. Prose has about 4."""
_EXTRA_PIECES = 2
"""A server may send a piece or two that are no token, such as the caller's own suffix."""


def most_read(body: Json, route: GuardedRoute) -> int:
    """The most tokens that a request's prompts can be. The JSON around a message stands for a template's markup."""
    is_bare_message = route.length_fields and route.api != "completions" and "messages" not in body
    total = _MESSAGE_TOKENS if is_bare_message else 0
    for name, value in body.items():
        if name in ("prompt", "context"):
            total += _prompt_size(value)
        elif name not in _NOT_READ and isinstance(value, str | list | dict):
            total += _field_size(name, value)
    return total


def _prompt_size(prompt: Any) -> int:
    if isinstance(prompt, list):
        return sum(map(_prompt_size, prompt))
    # Two more for a token that starts the text, and a space that a tokenizer puts before it.
    return _bytes(prompt) + 2 if isinstance(prompt, str) else 1


def _field_size(name: str, value: Any) -> int:
    if name == "images" and isinstance(value, list):
        return len(value) * MEDIA_TOKENS
    if name in ("messages", "input", "system", "content", "output") and isinstance(value, list):
        return sum(map(_part_size, value))
    return _json_bytes(value)


def _part_size(part: Any) -> int:
    if not isinstance(part, dict):
        return _json_bytes(part)
    if part.get("type") in _MEDIA:
        return MEDIA_TOKENS
    if part.get("type") == "document":
        return max(MEDIA_TOKENS, _json_bytes(part))
    # A call's `input` is the caller's own JSON, where no key means a picture.
    sizes = (_json_bytes(value) if name == "input" else _field_size(name, value) for name, value in part.items())
    return sum(sizes) + sum(len(name) + 4 for name in part) + 2


def _json_bytes(value: Any) -> int:
    return _bytes(json.dumps(value, ensure_ascii=False))


def _bytes(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))


def echo_tokens(body: Json) -> int:
    """How much of the caller's own text may come back in the reply, by the measure of `ReplyTally.least_written`.

    llama.cpp repeats a last assistant message, which it continues. vLLM and SGLang repeat what `echo` asks for.
    """
    if body.get("echo") and "prompt" in body:
        return _prompt_echo(body["prompt"])
    messages = body.get("messages") or body.get("input")
    last = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(last, dict) and (body.get("echo") or last.get("role") == "assistant"):
        return _prompt_echo("".join(_texts(last)))
    return 0


def _prompt_echo(prompt: Any) -> int:
    if isinstance(prompt, list):
        return sum(map(_prompt_echo, prompt))
    return _fewest_tokens(len(prompt.split()), _bytes(prompt)) + 1 if isinstance(prompt, str) else 1


def _fewest_tokens(words: int, size: int) -> int:
    """No tokenizer in use needs fewer for a text of so many words and bytes."""
    return max(words // 2, size // _LONGEST_MEAN_TOKEN)


def usage_in(item: Json, api: Api) -> Json:
    """The server's counts in a reply or an event, by their own names."""
    holder = item.get("response") or item.get("message") if "type" in item else None
    usage = item if api == "ollama" or "prompt_eval_count" in item else (holder or item).get("usage") or {}
    return {name: usage[name] for name in (*_READ, *_WRITTEN) if type(usage.get(name)) is int}


def tokens_read(usage: Json) -> int | None:
    """Servers that send both OpenAI's name and Anthropic's mean the same tokens by them."""
    if "prompt_tokens" in usage:
        return int(usage["prompt_tokens"])
    counts = [usage[name] for name in _READ if name in usage]
    return sum(counts) if counts else None


class ReplyTally:
    """The tokens of one reply: what the server says, beside what the guard saw pass. `limit` is that of a choice."""

    def __init__(self, api: Api, limit: int | None) -> None:
        self._api, self._limit = api, limit
        self._usage: Json = {}
        self.counted: int | None = None
        """The server's count of what it wrote."""
        self._choices: set[Any] = set()
        self._bytes = self._words = self._pieces = 0

    @property
    def read(self) -> int | None:
        return tokens_read(self._usage)

    @property
    def has_text(self) -> bool:
        return self._bytes > 0

    def note_read(self, tokens: int | None) -> None:
        """A count of the prompt from outside the reply."""
        if tokens is not None:
            self._usage["prompt_tokens"] = tokens

    def add(self, item: Json) -> None:
        """Takes a whole reply, or the next event of a stream."""
        self._choices.update(choice.get("index", 0) for choice in item.get("choices") or ())
        self._add_text(item)
        usage = usage_in(item, self._api)
        for name, count in usage.items():
            self._usage[name] = max(self._usage.get(name, 0), count)
        if any(name in usage for name in _WRITTEN):
            self.counted = max(self._usage.get(name, 0) for name in _WRITTEN)

    def _add_text(self, item: Json) -> None:
        # The Responses API's events other than deltas repeat text, beside the caller's own instructions and tools.
        repeats = self._api == "responses" and "delta" not in item
        if repeats:
            response = item.get("response") or item
            item = {"content": response.get("output") or item.get("item") or item.get("part")}
        text = "".join(_texts(item))
        size, words, positions = _bytes(text), len(text.split()), _positions(item)
        if repeats:
            is_new = size > self._bytes
            self._bytes = max(self._bytes, size)
            self._words = max(self._words, words)
            self._pieces = max(self._pieces, positions)
        else:
            is_new = bool(size or positions)
            self._bytes += size
            self._words += words
            self._pieces += max(positions, int(is_new))
        if is_new:
            # A count holds only for the text that came before it.
            self.counted = None

    def least_written(self, echo: int = 0) -> int:
        """The fewest tokens that the server can have written. `echo` is from `echo_tokens`."""
        by_text = _fewest_tokens(self._words, self._bytes) - echo
        return max(0, max(self._pieces, by_text) - _EXTRA_PIECES)

    def written(self, longest: int | None = None, echo: int = 0) -> int:
        """The server's count if it can be true, and otherwise the most that the text can be.

        `longest` is where the server ends a choice that has no limit.
        """
        least = self.least_written(echo)
        # llama.cpp counts only one of several choices.
        if self.counted is not None and self.counted >= least and len(self._choices) <= 1:
            return self.counted
        most = max(self._bytes, self._pieces)
        allowed = (self._limit or longest or 0) * max(1, len(self._choices))
        if allowed and least <= allowed:
            most = min(most, allowed)
        return max(most, self.counted or 0)


def _texts(value: Any, name: str = "") -> Iterator[str]:
    if name in _ARGUMENTS and value:
        yield value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    elif isinstance(value, str):
        if name in _TEXTS:
            yield value
    elif isinstance(value, list) and name not in ("logprobs", "context", "embedding", "embeddings"):
        for item in value:
            yield from _texts(item, name)
    elif isinstance(value, dict) and name != "logprobs":
        for key, item in value.items():
            # Most of an event's fields hold no text, and this runs for each token.
            if key in _TEXTS or key in _ARGUMENTS or isinstance(item, _NESTED):
                yield from _texts(item, key)


def _positions(value: Any) -> int:
    """How many tokens come with log-probabilities. Such a token may have no text."""
    if isinstance(value, list):
        return sum(_positions(item) for item in value if isinstance(item, dict))
    if not isinstance(value, dict):
        return 0
    if "token" in value and "logprob" in value:
        return 1
    if "token_logprobs" in value:
        return len(value["token_logprobs"])
    return sum(_positions(item) for name, item in value.items() if isinstance(item, _NESTED) and name not in _ARGUMENTS)


def text_of(reply: Json, api: Api) -> str:
    """All that the model wrote in a whole reply."""
    return "".join(_texts(reply.get("output") if api == "responses" else reply))
