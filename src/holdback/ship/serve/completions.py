"""OpenAI's completion requests and replies. The guard has checked each field's type and range."""

import collections
import dataclasses
import itertools
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from holdback.dialects.fields import FIELDS
from holdback.guarding.asgi import Json, Refusal, bad_field
from holdback.ship.serve.wire import Limits

_COMPLETION_TOKENS = 16
"""OpenAI's default on the completions route."""
_MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 256
_CHARACTERS_PER_TOKEN = 64
"""A text this much longer than the limit is refused without being tokenised."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0


_SAMPLING = [field.name for field in dataclasses.fields(Sampling)]
_IMPLEMENTED = {
    *_SAMPLING,
    *("model", "prompt", "messages", "n", "max_tokens", "max_completion_tokens", "stop", "seed", "repeat_penalty"),
    *("stream", "stream_options", "logprobs", "top_logprobs", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens", "logit_bias"),
}
_WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "tool_choice", "parallel_tool_calls"),
    *("cache_prompt", "cache_salt", "prompt_cache_key", "prompt_cache_retention", "extra_key", "keep_alive"),
}
"""They name the caller, or concern tools or a prompt cache, and this server has neither."""
_ALWAYS_ON = {"skip_special_tokens": True, "spaces_between_special_tokens": True}


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    prompts: list[list[int]]
    choices: int
    """For each prompt."""
    max_tokens: list[int]
    """For each prompt."""
    sampling: Sampling
    bias: dict[int, float]
    """The key's text mark, by token id. The guard passes no bias of a caller's."""
    seed: int | None
    stops: tuple[str, ...]
    logprobs: int | None
    """How many of the likeliest tokens to list."""

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))


@dataclass(frozen=True)
class Delta:
    choice: int
    text: str
    token: Json | None = None
    """The token that was drawn, in the chat route's shape, with log-probabilities if they were asked for."""
    finish_reason: str | None = None


def read_request(body: Json, tokenizer: Any, limits: Limits, *, chat: bool) -> CompletionRequest:
    _refuse_unsupported(body)
    given, choices = [_chat_text(body, tokenizer)] if chat else _prompts(body), body.get("n", 1)
    if len(given) * choices > limits.max_batch:
        raise Refusal(400, "batch_too_large", f"The request asks for over {limits.max_batch} choices. Ask for fewer.")
    # A template writes its own special tokens.
    special, field = body.get("add_special_tokens", not chat), "messages" if chat else "prompt"
    prompts = [_token_ids(prompt, tokenizer, limits, special, field) for prompt in given]
    stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop", [])
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARACTERS for stop in stops):
        raise bad_field("stop", f"at most {_MAX_STOPS} strings of at most {_MAX_STOP_CHARACTERS} characters")
    wanted = body.get("max_completion_tokens", body.get("max_tokens", None if chat else _COMPLETION_TOKENS))
    settings = {"repetition_penalty": body.get("repeat_penalty", 1.0), **body}
    return CompletionRequest(
        prompts=prompts,
        choices=choices,
        max_tokens=_max_tokens(prompts, choices, wanted, limits),
        sampling=Sampling(**{name: settings[name] for name in _SAMPLING if name in settings}),
        bias={int(token): value for token, value in body.get("logit_bias", {}).items()},
        seed=body.get("seed"),
        stops=tuple(filter(None, stops)),
        logprobs=body.get("top_logprobs" if chat else "logprobs"),
    )


def _refuse_unsupported(body: Json) -> None:
    for name in sorted(body.keys() - _IMPLEMENTED - _WITHOUT_EFFECT):
        value = body[name]
        if not (value == _ALWAYS_ON[name] if name in _ALWAYS_ON else name in FIELDS and FIELDS[name].is_neutral(value)):
            raise Refusal(400, "not_supported", f"This server does not support {name}. Leave it out.", name)


def _max_tokens(prompts: Sequence[Sequence[int]], choices: int, wanted: int | None, limits: Limits) -> list[int]:
    """What is written counts towards the limit on a request too. Choices with no stated length share what is left."""
    left, count = limits.max_batch_tokens - sum(map(len, prompts)), len(prompts) * choices
    if left < 0:
        raise Refusal(400, "too_many_tokens", f"The prompts have over {limits.max_batch_tokens:,} tokens. Send fewer.")
    asked = limits.max_length if wanted is None or wanted < 0 else wanted
    lengths = [min(asked, limits.max_length - len(prompt)) for prompt in prompts]
    if choices * sum(lengths) <= left:
        return lengths
    if wanted is None or count == 1:
        return [min(length, left // count) for length in lengths]
    message = f"The prompts and their choices could pass {limits.max_batch_tokens:,} tokens. Lower n or max_tokens."
    raise Refusal(400, "too_many_tokens", message, "max_tokens")


def _prompts(body: Json) -> list[Any]:
    prompt = body.get("prompt")
    if not prompt:
        raise bad_field("prompt", "given, and not empty")
    return [prompt] if isinstance(prompt, str) or type(prompt[0]) is int else list(prompt)


def _chat_text(body: Json, tokenizer: Any) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise Refusal(400, "no_chat_template", "This model has no chat template. Use /v1/completions.")
    messages = [{"role": message.get("role"), "content": _content(message)} for message in body.get("messages", [])]
    if not messages or not all(isinstance(value, str) for message in messages for value in message.values()):
        raise bad_field("messages", "a list of at least one message, each with a role and text as its content")
    continued = body.get("continue_final_message", False)
    options = {
        **{name: body[name] for name in ("reasoning_effort",) if name in body},
        **body.get("chat_template_kwargs", {}),
        "add_generation_prompt": body.get("add_generation_prompt", not continued),
        "continue_final_message": continued,
    }
    try:
        text: str = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception:  # A template is a program, and can fail in any way on roles that it does not expect.
        raise bad_field("messages", "in an order of roles that the model's chat template takes") from None
    return text


def _content(message: Json) -> Any:
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _token_ids(prompt: Any, tokenizer: Any, limits: Limits, add_special_tokens: bool, field: str) -> list[int]:
    too_long = Refusal(
        400, "context_length_exceeded", f"A prompt must have under {limits.max_length:,} tokens. Shorten it.", field
    )
    if isinstance(prompt, str):
        if len(prompt) > _CHARACTERS_PER_TOKEN * limits.max_length:
            raise too_long
        # JSON can hold half of a surrogate pair, which no tokenizer takes.
        text = prompt.encode(errors="replace").decode()
        prompt = tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
    if not isinstance(prompt, list) or not prompt or any(type(token) is not int for token in prompt):
        raise bad_field(field, "text or token ids, or a list of either, and not empty")
    if not 0 <= min(prompt) <= max(prompt) < limits.vocabulary_size:
        message = f"A token id is out of range. Keep each from 0 to {limits.vocabulary_size - 1:,}."
        raise Refusal(400, "out_of_range", message, field)
    if len(prompt) >= limits.max_length:
        raise too_long
    return prompt


class CompletionReply:
    def __init__(self, model: str, request: CompletionRequest, *, chat: bool) -> None:
        self._request, self._chat = request, chat
        name = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._characters: collections.Counter[int] = collections.Counter()
        self._tokens = 0

    def whole(self, deltas: Sequence[Delta]) -> Json:
        by_choice = itertools.groupby(deltas, lambda delta: delta.choice)
        choices = [self._choice(list(group), "message") for _, group in by_choice]
        return {**self._wrapped(choices, "chat.completion"), "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        return self._wrapped([self._choice([delta], "delta")], "chat.completion.chunk")

    def usage_chunk(self) -> Json:
        return {**self._wrapped([], "chat.completion.chunk"), "usage": self._usage()}

    def _wrapped(self, choices: list[Json], chat_kind: str) -> Json:
        return {**self._head, "object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, deltas: Sequence[Delta], part: str) -> Json:
        index, text = deltas[0].choice, "".join(delta.text for delta in deltas)
        role = {} if index in self._characters else {"role": "assistant"}
        tokens, offsets = [], []
        for delta in deltas:
            if delta.token is not None:
                tokens.append(delta.token)
                offsets.append(self._characters[index])
            self._characters[index] += len(delta.text)
        self._tokens += len(tokens)
        return {
            "index": index,
            **({part: {**role, "content": text}} if self._chat else {"text": text}),
            "logprobs": None if self._request.logprobs is None else self._logprobs(tokens, offsets),
            "finish_reason": deltas[-1].finish_reason,
        }

    def _logprobs(self, tokens: list[Json], offsets: list[int]) -> Json:
        if self._chat:
            return {"content": tokens}
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            # Where two tokens have the same text, the likelier one stays.
            "top_logprobs": [{top["token"]: top["logprob"] for top in token["top_logprobs"][::-1]} for token in tokens],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        prompt = self._request.prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}
