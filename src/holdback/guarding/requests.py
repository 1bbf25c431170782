"""Building the request that the server gets, field by field, from the one that the caller sent."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from holdback.dialects import fields
from holdback.dialects.fields import FIELDS
from holdback.guarding import sampling
from holdback.guarding.asgi import Json, Refusal, bad_field
from holdback.guarding.logprobs import Grant
from holdback.guarding.options import GuardPolicy
from holdback.guarding.routes import ByType, GuardedRoute, Shape
from holdback.guarding.schemas import choice_in, loosen_tools

USUAL_TOKENS = 4096
"""A limit below this fits any server's context."""
OUTPUT_TOKENS = 131_072
"""The most that a request may ask to have written, unless the owner says otherwise."""
COMPLETION_TOKENS = 16
"""OpenAI's default on the completions route."""
LOGPROBS_INCLUDED = "message.output_text.logprobs"
_INCLUDABLE = (LOGPROBS_INCLUDED, "reasoning.encrypted_content")
_FORMAT_PARENTS = {"responses": "text", "messages": "output_config"}
_SHORTHANDS = ("tool_choice", "image_url")
"""Objects that may also be given as a string."""


@dataclass(frozen=True)
class Part:
    """One of the requests that the server gets for a caller's one."""

    body: Json
    first_index: int = 0
    """The number of its first choice in the caller's reply."""
    repeats_prompt: bool = False
    """Whether an earlier part has the same prompt, which the caller sent once."""


@dataclass
class Admitted:
    route: GuardedRoute
    body: Json
    dropped: list[str]
    grant: Grant = field(default_factory=Grant)
    changed: list[str] = field(default_factory=list)
    seeded: bool = False

    @property
    def settings(self) -> Json:
        """The part of the body that holds the sampler's settings."""
        options: Json = self.body.setdefault("options", {}) if self.route.api == "ollama" else self.body
        return options

    @property
    def prompts(self) -> list[Any]:
        prompt = self.body.get("prompt")
        is_batch = type(prompt) is list and prompt and not any(type(item) is int for item in prompt)
        return self.body["prompt"] if is_batch else [prompt]

    @property
    def choices(self) -> int:
        return len(self.prompts) * int(self.body.get("n", 1))

    @property
    def max_tokens(self) -> int | None:
        """Of one choice."""
        stated: list[int] = [self.settings[name] for name in self.route.length_fields if name in self.settings]
        return max(stated) if stated and min(stated) > 0 else None

    @property
    def forces_call(self) -> bool:
        choice = self.body.get("tool_choice", "auto")
        return (choice.get("type") if isinstance(choice, dict) else choice) not in ("auto", "none")

    @property
    def states_limit(self) -> bool:
        """True also of one such as -1, which asks for no end."""
        return any(name in self.settings for name in self.route.length_fields)

    def limit_to(self, tokens: int) -> None:
        names = [name for name in self.route.length_fields if name in self.settings]
        for name in names or self.route.length_fields[:1]:
            if not 0 < self.settings.get(name, 0) <= tokens:
                self.set(name, tokens)

    def keep_default_limit(self) -> None:
        """Before a limit is made up, which must not raise OpenAI's default."""
        if self.route.api == "completions" and not self.states_limit:
            self.limit_to(COMPLETION_TOKENS)

    def set(self, name: str, value: Any) -> None:
        """Changes a setting, and tells the caller."""
        self.settings[name] = value
        if name not in self.changed:
            self.changed.append(name)

    def spell_out_limit(self) -> None:
        """Ollama ignores max_completion_tokens, so a limit that others rely on goes under the usual name too."""
        if self.max_tokens:
            self.settings.setdefault(self.route.length_fields[0], self.max_tokens)

    def parts(self, key: bytes, *, one_choice_each: bool) -> list[Part]:
        """Servers seed each prompt of a list alike, so equal ones must go apart to differ."""
        prompts = self.prompts
        count = int(self.body.get("n", 1))
        must_differ = not self.seeded and self.body.get("temperature") != 0
        repeats = must_differ and len(prompts) > 1 and len(set(map(repr, prompts))) < len(prompts)
        if self.choices == 1 or not (one_choice_each or repeats):
            return [Part(self.body)]
        parts = []
        for index in range(0, self.choices, 1 if one_choice_each else count):
            body = self.body | {"seed": sampling.keyed_seed([self.body["seed"], index], key)}
            if len(prompts) > 1:
                prompt = prompts[index // count]
                # Ollama and `transformers serve` take only a string.
                body["prompt"] = prompt if isinstance(prompt, str) else [prompt]
            if one_choice_each:
                body.pop("n", None)
            parts.append(Part(body, index, repeats_prompt=index % count > 0))
        return parts


def admit(asked: Json, route: GuardedRoute, policy: GuardPolicy, key: bytes) -> Admitted:
    builder = _Builder(policy)
    request = Admitted(route, builder.fields(asked, route.request, ""), builder.dropped)
    if asked.get("tools") and request.body.get("tools") == []:
        # Every tool was skipped, and some servers refuse an empty list.
        del request.body["tools"]
        if request.body.get("tool_choice") in ("auto", {"type": "auto"}):
            del request.body["tool_choice"]
    _check_constraints(request, policy)
    if not policy.allow_schemas and loosen_tools(request.body.get("tools", [])):
        request.changed.append("tools")
    if not route.length_fields:
        return request
    settings = request.settings
    request.seeded = sampling.is_seeded(settings)
    settings["seed"] = sampling.replacement_seed(request.body, settings, key)
    coarser = sampling.rounded(settings) | sampling.rounded_extras(settings, policy.allow_field)
    settings |= coarser
    request.changed += sorted(coarser)
    _make_limits_agree(request)
    _limit_work(request, policy)
    _grant_logprobs(request, policy)
    return request


class _Builder:
    """Keys come out in the shape's order, so that equal requests are equal bytes."""

    def __init__(self, policy: GuardPolicy) -> None:
        self._policy = policy
        self.dropped: list[str] = []

    def fields(self, given: Json, shape: Mapping[str, Shape], path: str) -> Json:
        """An object whose names are those of the field table."""
        given = {name: value for name, value in given.items() if value is not None}
        allowed = {name: given.pop(name) for name in self._policy.allow_field if name in given}
        for name, value in given.items():
            if name not in shape:
                self._leave_out(name, value, path)
            elif name in FIELDS and (rule := FIELDS[name].rule):
                _checked(path + name, value, rule)
        kept = {name: self._value(given[name], shape[name], path + name) for name in shape if name in given}
        # 1 and 1.0 are one request.
        whole = {name: int(kept[name]) for name in fields.SEARCHABLE.intersection(kept) if kept[name] % 1 == 0}
        return kept | whole | allowed

    def _value(self, value: Any, shape: Shape, path: str) -> Any:
        if value is None or (type(value) is str and path.endswith(_SHORTHANDS)):
            return value
        if isinstance(shape, list):
            if isinstance(value, dict):
                raise bad_field(path, "a list")
            return self._items(value, shape[0], path) if type(value) is list else value
        if callable(shape):
            try:
                return shape(value)
            except TypeError:
                raise bad_field(path, "a plain value, not a list or an object") from None
        if not isinstance(value, dict):
            raise bad_field(path, "an object")
        if isinstance(shape, ByType):
            if not isinstance(kind := value.get("type") or shape.default, str) or kind not in shape.shapes:
                message = f"{path} of the type {str(kind)[:40]!r} is not allowed here. Use {', '.join(shape.shapes)}."
                raise _not_allowed(path, message)
            rest = self._value({name: item for name, item in value.items() if name != "type"}, shape.shapes[kind], path)
            return {"type": kind, **rest} if "type" in value else rest
        if path == "options":
            return self.fields(value, shape, "options.")
        for name, item in value.items():
            if name not in shape and item is not None:
                self._leave_out(name, item, path + ".")
        return {name: self._value(value[name], shape[name], f"{path}.{name}") for name in shape if name in value}

    def _items(self, items: list[Any], shape: Shape, path: str) -> list[Any]:
        kept = []
        for item in items:
            if isinstance(shape, ByType) and shape.skips(item):
                self._note_dropped(f"{path}.{item['type']}")
            else:
                kept.append(self._value(item, shape, path))
        return kept

    def _leave_out(self, name: str, value: Any, path: str) -> None:
        """What a server would act on is refused by name. The rest is dropped, and named in a header."""
        # A custom tool's `format` is not Ollama's field of that name.
        known = None if path.endswith("tools.") and name == "format" else FIELDS.get(name)
        if known and known.effect != "safe" and not known.is_neutral(value):
            raise _not_allowed(path + name, f"{path}{name} is not allowed here. Leave it out.")
        self._note_dropped(path + name)

    def _note_dropped(self, name: str) -> None:
        if len(self.dropped) < 16 and name not in self.dropped:
            self.dropped.append(name)


def _check_constraints(request: Admitted, policy: GuardPolicy) -> None:
    body = request.body
    if bias := body.pop("logit_bias", None):
        body["logit_bias"] = _bias(bias, policy)
    if body.get("min_tokens") and body.get("stop_token_ids"):
        # vLLM and SGLang then mask those ids, which is `allowed_token_ids` by another name.
        raise _not_allowed("min_tokens", "min_tokens is not allowed together with stop_token_ids. Leave one out.")
    if not set(body.get("include", ())).issubset(_INCLUDABLE):
        raise _not_allowed("include", f"include may name only {' and '.join(_INCLUDABLE)}.")
    if type(body.get("format")) is str and body["format"] not in ("", "json"):
        raise bad_field("format", '"json" or a schema')
    if policy.allow_schemas:
        return
    name, wanted = _output_format(request)
    schemas = [wanted] if name == "format" else [wanted.get("schema"), (wanted.get("json_schema") or {}).get("schema")]
    for schema in schemas:
        _require_no_choice(name, None if schema in ("", "json") else schema)
    if request.forces_call:
        # llama.cpp takes a named tool as "any of them".
        if len(body.get("tools", ())) != 1 or body["tools"][0].get("type") == "namespace":
            raise _not_allowed("tool_choice", "A call can be forced here only with one tool. Send one, or use auto.")
        tool = body["tools"][0].get("function") or body["tools"][0]
        _require_no_choice("tool_choice", tool.get("parameters", tool.get("input_schema")))


def _output_format(request: Admitted) -> tuple[str, Any]:
    if request.route.api == "ollama":
        return "format", request.body.get("format", "")
    if parent := _FORMAT_PARENTS.get(request.route.api):
        return f"{parent}.format", request.body.get(parent, {}).get("format") or {}
    return "response_format", request.body.get("response_format", {})


def _require_no_choice(name: str, schema: Any) -> None:
    if cause := choice_in(schema):
        message = f"{name} would enforce a schema with {cause}, which is not allowed here. Take that out of the schema."
        raise _not_allowed(name, message)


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
    return dict(sorted(bias.items()))


def _make_limits_agree(request: Admitted) -> None:
    """Afterwards either each stated limit is a positive number, or none is and the request has no limit."""
    settings = request.settings
    names = [name for name in request.route.length_fields if name in settings]
    for name in names:
        # Clients send 0 to fill the cache or count a prompt. Ollama reads it as no limit, which stands on its own API.
        if settings[name] == 0 and request.route.api != "ollama":
            request.set(name, 1)
    numbers = [settings[name] for name in names if settings[name] > 0]
    for name in names:
        if numbers and settings[name] < 0:
            request.set(name, max(numbers))


def _limit_work(request: Admitted, policy: GuardPolicy) -> None:
    allowed = policy.max_output_tokens or OUTPUT_TOKENS
    if request.choices > (limit := min(policy.max_choices, allowed)):
        message = f"The request asks for over {limit:,} choices, counting n for each prompt. Ask for fewer."
        raise Refusal(400, "batch_too_large", message, "n" if len(request.prompts) == 1 else "prompt")
    share = allowed // request.choices
    # vLLM refuses a limit past its context, so none is made up unless the owner set one or it is small.
    if request.max_tokens or policy.max_output_tokens or share < USUAL_TOKENS:
        request.keep_default_limit()
        request.limit_to(share)
    if policy.max_output_tokens:
        request.spell_out_limit()


def _grant_logprobs(request: Admitted, policy: GuardPolicy) -> None:
    body, api = request.body, request.route.api
    switch, count = body.pop("logprobs", False), body.pop("top_logprobs", 0)
    if api == "completions":
        switch, count = switch is not False, _checked("logprobs", switch or 0, fields.COUNT)
    elif api == "responses":
        if switch := LOGPROBS_INCLUDED in body.get("include", ()):
            body["include"] = [name for name in body["include"] if name != LOGPROBS_INCLUDED]
    elif not _checked("logprobs", switch, fields.SWITCH) and count:
        raise bad_field("logprobs", "true when top_logprobs is given")
    if not switch:
        return
    if not policy.top_logprobs:
        request.dropped.append("logprobs")
        return
    format_name, wanted = _output_format(request)
    steering = [format_name] if wanted and wanted != {"type": "text"} else []
    for name, value in (body | request.settings).items():
        if name in FIELDS and FIELDS[name].effect == "steers" and not FIELDS[name].is_neutral(value):
            steering.append(name)
    if steering:
        raise _not_allowed(steering[0], f"{steering[0]} is not allowed together with logprobs. Leave one out.")
    listed = min(count, policy.top_logprobs)
    request.grant = Grant(listed, listed or policy.top_logprobs)
    # One more than is shown: see `logprobs.LogprobFilter._ranked`.
    asked = request.grant.ranks + 1
    if api == "responses":
        body |= {"include": [*body["include"], LOGPROBS_INCLUDED], "top_logprobs": asked}
    else:
        body |= {"logprobs": asked} if api == "completions" else {"logprobs": True, "top_logprobs": asked}


def _checked(name: str, value: Any, rule: fields.Rule) -> Any:
    if not rule.fits(value):
        raise bad_field(name, rule.wanted)
    return value


def _not_allowed(name: str, message: str) -> Refusal:
    return Refusal(400, "field_not_allowed", message, name)
