"""An OpenAI-style request as token ids and settings. The guard has checked each field's type and range."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from holdback.deployment.serve.decoding import Sampling
from holdback.deployment.wire import Limits
from holdback.web.asgi import Json, Refusal, bad_field

_UNSUPPORTED = {"echo": False, "tools": [], "response_format": {"type": "text"}}
_COMPLETION_TOKENS = 16
"""OpenAI's default on the completions route."""
_MOST_STOPS, _LONGEST_STOP = 16, 256
_CHARACTERS_PER_TOKEN = 64
"""A text this much longer than the limit is refused without being tokenised."""


@dataclass(frozen=True, kw_only=True)
class Order:
    prompts: list[list[int]]
    choices: int
    """For each prompt."""
    max_tokens: int | None
    sampling: Sampling
    seed: int | None
    stops: tuple[str, ...]
    logprobs: int | None
    """How many of the likeliest tokens to list."""


def read_order(body: Json, tokenizer: Any, limits: Limits, *, chat: bool) -> Order:
    for name, idle in _UNSUPPORTED.items():
        if body.get(name, idle) != idle:
            raise Refusal(400, "not_supported", f"This server does not support {name}. Leave it out.", name)
    given = [_chat_text(body, tokenizer)] if chat else _prompts(body)
    if len(given) * body.get("n", 1) > limits.max_batch:
        raise Refusal(400, "batch_too_large", f"The request asks for over {limits.max_batch} choices. Ask for fewer.")
    prompts = [_token_ids(prompt, tokenizer, limits, chat=chat) for prompt in given]
    if sum(map(len, prompts)) > limits.max_batch_tokens:
        raise Refusal(400, "too_many_tokens", f"The prompts have over {limits.max_batch_tokens:,} tokens. Send fewer.")
    stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop", [])
    if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
        raise bad_field("stop", f"at most {_MOST_STOPS} strings of at most {_LONGEST_STOP} characters")
    wanted: Any = body.get("max_completion_tokens", body.get("max_tokens", -1 if chat else _COMPLETION_TOKENS))
    settings = {"repetition_penalty": body.get("repeat_penalty", 1.0), **body}
    names = [field.name for field in dataclasses.fields(Sampling)]
    return Order(
        prompts=prompts,
        choices=body.get("n", 1),
        max_tokens=None if wanted < 0 else wanted,
        sampling=Sampling(**{name: settings[name] for name in names if name in settings}),
        seed=body.get("seed"),
        stops=tuple(filter(None, stops)),
        logprobs=body.get("top_logprobs" if chat else "logprobs"),
    )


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
    try:
        text: str = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # A template is a program, and can fail in any way on roles that it does not expect.
        raise bad_field("messages", "in an order of roles that the model's chat template takes") from None
    return text


def _content(message: Json) -> Any:
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _token_ids(prompt: Any, tokenizer: Any, limits: Limits, *, chat: bool) -> list[int]:
    field = "messages" if chat else "prompt"
    too_long = Refusal(
        400, "context_length_exceeded", f"A prompt must have under {limits.max_length:,} tokens. Shorten it.", field
    )
    if isinstance(prompt, str):
        if len(prompt) > _CHARACTERS_PER_TOKEN * limits.max_length:
            raise too_long
        # JSON can hold half of a surrogate pair, which no tokenizer takes. A template writes its own special tokens.
        text = prompt.encode(errors="replace").decode()
        prompt = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
    if not isinstance(prompt, list) or not prompt or any(type(token) is not int for token in prompt):
        raise bad_field(field, "text or token ids, or a list of either, and not empty")
    if not 0 <= min(prompt) <= max(prompt) < limits.vocabulary_size:
        message = f"A token id is out of range. Keep each from 0 to {limits.vocabulary_size - 1:,}."
        raise Refusal(400, "out_of_range", message, field)
    if len(prompt) >= limits.max_length:
        raise too_long
    return prompt
