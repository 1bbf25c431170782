"""The routes that the guard answers, with every field that may pass in each direction.

A shape says what is kept of a JSON value. A dict keeps the keys that it names, a list of one shape keeps a list of
those or a plain string, `ByType` chooses by the value's `type`, and a function returns what to keep.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from holdback.dialects.fields import REASONING_BUDGETS
from holdback.guarding.asgi import Json

Api = Literal["chat", "completions", "responses", "messages", "ollama"]


@dataclass(frozen=True)
class ByType:
    shapes: Mapping[str, "Shape"]
    default: str = ""
    skipped: str = ""
    """A pattern of the types that are left out of their list. Any other unknown type is refused."""

    def skips(self, value: Any) -> bool:
        kind = value.get("type") if isinstance(value, dict) else None
        return bool(self.skipped and isinstance(kind, str) and re.fullmatch(self.skipped, kind))


Shape = Mapping[str, "Shape"] | list["Shape"] | ByType | Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class GuardedRoute:
    api: Api
    request: Mapping[str, Shape] = field(default_factory=dict)
    """Empty for a GET. The field table has the type and range of each name at the top, and in Ollama's `options`."""
    reply: Mapping[str, Shape]
    """Also of each event in a stream."""
    required: str | None = None
    """A reply without this field is not the route's."""
    length_fields: tuple[str, ...] = ()
    """Names for the most tokens to write. Every server knows the first, and only a route that samples has any."""
    embeds: bool = False

    @property
    def runs_model(self) -> bool:
        return bool(self.length_fields) or self.embeds


def scalar(value: Any) -> Any:
    if isinstance(value, dict | list):
        raise TypeError("not a plain value")
    return value


def opaque(value: Any) -> Any:
    """The caller's own JSON, such as a tool's schema or arguments."""
    return value


def logprobs(value: Any) -> Any:
    """Stands for the request's `LogprobFilter`."""
    raise TypeError("not filtered")


def _emptied(_: Any) -> list[Any]:
    return []


def _counts(usage: Json) -> Json:
    kept = {name: value for name, value in usage.items() if type(value) in (int, dict)}
    return {name: _counts(value) if type(value) is dict else value for name, value in kept.items()}


def _model_info(info: Json) -> Json:
    """Clients size their prompts by the context. The rest states the width."""
    return {name: scalar(value) for name, value in info.items() if name.endswith((".architecture", ".context_length"))}


def _sizing_parameters(lines: str) -> str:
    """Of a Modelfile's parameters, those by which clients size and stop their prompts."""
    return "\n".join(line for line in lines.splitlines() if re.match(r"(stop|num_ctx|num_predict)\s", line))


def _failure(error: Json) -> Json:
    crashed = error.get("code") in (None, "server_error")
    return {"code": scalar(error.get("code")), "message": "The server failed." if crashed else str(error["message"])}


def _plain(names: str, **nested: Shape) -> dict[str, Shape]:
    return {**dict.fromkeys(names.split(), scalar), **nested}


def _by_rule(names: str, **nested: Shape) -> dict[str, Shape]:
    return {**dict.fromkeys(names.split(), opaque), **nested}


_SAMPLER = "temperature top_p top_k min_p seed stop frequency_penalty presence_penalty repeat_penalty repeat_last_n"
_EXTRAS = (
    f"model stream user {_SAMPLER} repetition_penalty logit_bias max_tokens min_tokens ignore_eos stop_token_ids "
    "cache_salt cache_prompt lora_path add_special_tokens skip_special_tokens spaces_between_special_tokens "
    "no_stop_trim include_stop_str_in_output truncate_prompt_tokens store metadata service_tier safety_identifier "
    "prompt_cache_key prompt_cache_retention truncation_side extra_key"
)
_TEMPLATE = (
    "chat_template_kwargs add_generation_prompt continue_final_message reasoning_effort reasoning_format "
    f"include_reasoning separate_reasoning stream_reasoning {REASONING_BUDGETS}"
)
_CACHE = _plain("type ttl")
_FUNCTION = _plain("name description", parameters=opaque, strict=scalar)
_SERVER_TOOLS = r"(web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|tool_search)\w*"
"""Tools that the server itself would run, at a cost that no quota counts. Most servers skip them, as the guard does."""
_TOOLS: Shape = [ByType({"function": _plain("", function=_FUNCTION)}, default="function", skipped=_SERVER_TOOLS)]
_CALLS: Shape = [_plain("index id type", function=_plain("index name", arguments=opaque))]
_SCHEMA = _plain("name description strict", schema=opaque)
_COMPLETING = _by_rule(
    f"{_EXTRAS} max_completion_tokens n logprobs",
    stream_options=_plain("include_usage"),
    response_format=ByType(
        {
            "text": {},
            "json_object": _plain("", schema=opaque),
            "json_schema": _plain("", json_schema=_SCHEMA, schema=opaque),
        }
    ),
)
_CHAT_PART = ByType(
    {
        "text": _plain("text", cache_control=_CACHE),
        "refusal": _plain("refusal"),
        "thinking": _plain("thinking"),
        "tool_reference": _plain("name"),
        "image_url": {"image_url": _plain("url detail")},
        "video_url": {"video_url": _plain("url")},
        "audio_url": {"audio_url": _plain("url")},
        "input_audio": {"input_audio": _plain("data format")},
        "file": {"file": _plain("file_data file_id filename")},
    }
)
_CHAT_MESSAGE = _plain(
    "role name tool_call_id refusal reasoning reasoning_content prefix", content=[_CHAT_PART], tool_calls=_CALLS
)
_SAID = _plain("role reasoning reasoning_content refusal", content=[_plain("type text")], tool_calls=_CALLS)
_COMPLETED = _plain(
    "id object created model system_fingerprint service_tier",
    choices=[
        _plain("index text finish_reason stop_reason matched_stop", message=_SAID, delta=_SAID, logprobs=logprobs)
    ],
    usage=_counts,
)

_RESPONSE_PART = ByType(
    {
        **dict.fromkeys(("input_text", "text", "summary_text", "reasoning_text"), _plain("text")),
        # Clients send earlier output back as they got it.
        "output_text": _plain("text", annotations=_emptied, logprobs=_emptied),
        "refusal": _plain("refusal"),
        "input_image": _plain("image_url file_id detail"),
        "input_file": _plain("file_data file_id file_url filename"),
    }
)
_RESPONSE_ITEM = ByType(
    {
        "message": _plain("id role status phase", content=[_RESPONSE_PART]),
        "reasoning": _plain("id status encrypted_content", summary=[_RESPONSE_PART], content=[_RESPONSE_PART]),
        "function_call": _plain("id call_id name namespace arguments status"),
        "custom_tool_call": _plain("id call_id name namespace input status"),
        "custom_tool_call_output": _plain("id call_id name status", output=[_RESPONSE_PART]),
        "function_call_output": _plain("id call_id status", output=[_RESPONSE_PART]),
        "item_reference": _plain("id"),
    },
    default="message",
    skipped=_SERVER_TOOLS,
)
# A custom tool's `format` may be a grammar, so it is dropped, and the tool takes any text.
_CALLABLE = {"function": _FUNCTION, "custom": _plain("name description")}
_RESPONSE_TOOL = ByType(
    {**_CALLABLE, "namespace": _plain("name description", tools=[ByType(_CALLABLE)])},
    skipped=f"{_SERVER_TOOLS}|local_shell|shell|apply_patch|computer\\w*",
)
_RESPONDING = _by_rule(
    f"{_EXTRAS} {_TEMPLATE} instructions max_output_tokens max_tool_calls parallel_tool_calls previous_response_id "
    "truncation include top_logprobs",
    input=[_RESPONSE_ITEM],
    tools=[_RESPONSE_TOOL],
    tool_choice=ByType({"function": _plain("name")}),
    reasoning=_plain("effort summary"),
    text=_plain("verbosity", format=ByType({"text": {}, "json_object": {}, "json_schema": _SCHEMA})),
)
_OUTPUT_PART = _plain("type text refusal", annotations=_emptied, logprobs=logprobs)
_OUTPUT_ITEM = _plain(
    "type id role status phase call_id name namespace arguments input encrypted_content",
    content=[_OUTPUT_PART],
    summary=[_OUTPUT_PART],
)
_RESPONSE = _plain(
    "id object created_at completed_at model status temperature top_p max_output_tokens parallel_tool_calls "
    "previous_response_id truncation service_tier store user",
    **_by_rule("instructions metadata reasoning text tools tool_choice"),
    output=[_OUTPUT_ITEM],
    usage=_counts,
    incomplete_details=_plain("reason"),
    error=_failure,
)
_RESPONSE_EVENT = _plain(
    "type sequence_number item_id output_index content_index summary_index delta arguments input name refusal",
    response=_RESPONSE,
    item=_OUTPUT_ITEM,
    part=_OUTPUT_PART,
    logprobs=logprobs,
)

_MEDIA_BLOCKS = {
    "text": _plain("text", cache_control=_CACHE),
    "image": _plain("", source=_plain("type media_type data url"), cache_control=_CACHE),
    "tool_reference": _plain("tool_name name", cache_control=_CACHE),
    "document": _plain("title context", source=_plain("type media_type data url"), cache_control=_CACHE),
}
_BLOCK = ByType(
    {
        **_MEDIA_BLOCKS,
        "thinking": _plain("thinking signature"),
        "redacted_thinking": _plain("data"),
        "tool_use": _plain("id name", input=opaque, cache_control=_CACHE),
        "tool_result": _plain("tool_use_id is_error", content=[ByType(_MEDIA_BLOCKS)], cache_control=_CACHE),
    },
    # Earlier calls of the server's own tools, and their results.
    skipped=r"server_tool_use|\w+_tool_result",
)
_MESSAGING = _by_rule(
    "model stream max_tokens temperature top_p top_k seed stop_sequences metadata service_tier cache_salt "
    "chat_template_kwargs",
    system=[_BLOCK],
    messages=[_plain("role", content=[_BLOCK])],
    tools=[
        ByType(
            {"custom": _plain("name description strict", input_schema=opaque, cache_control=_CACHE)},
            default="custom",
            # Anthropic's own tools, whose schemas only its models know, have a date in their type.
            skipped=rf"{_SERVER_TOOLS}|\w+_\d{{8}}",
        )
    ],
    tool_choice=_plain("type name disable_parallel_tool_use"),
    thinking=_plain("type budget_tokens display"),
    output_config=_plain("effort", format=ByType({"json_schema": _plain("", schema=opaque)})),
    cache_control=_CACHE,
)
_OUTPUT_BLOCK = _plain("type text thinking signature data id name", input=opaque)
_MESSAGE = _plain("id type role model stop_reason stop_sequence", content=[_OUTPUT_BLOCK], usage=_counts)
_MESSAGE_EVENT = _plain(
    "index",
    message=_MESSAGE,
    content_block=_OUTPUT_BLOCK,
    delta=_plain("type text thinking signature partial_json stop_reason stop_sequence"),
)

_RUNNER = "num_ctx num_batch num_gpu main_gpu num_thread use_mmap use_mlock numa low_vram f16_kv"
_OLLAMA = _by_rule(
    "model stream keep_alive think format truncate shift logprobs top_logprobs",
    options=_by_rule(f"{_SAMPLER} {_RUNNER} num_predict num_keep"),
)
_OLLAMA_MESSAGE = _plain("role content thinking tool_name tool_call_id", images=[scalar], tool_calls=_CALLS)
_OLLAMA_REPLY = _plain(
    "model created_at response thinking done done_reason total_duration load_duration prompt_eval_count "
    "prompt_eval_duration eval_count eval_duration",
    message=_OLLAMA_MESSAGE,
    context=[int],
    logprobs=logprobs,
)
_DETAILS = _plain("format family parameter_size quantization_level context_length", families=[scalar])
_OLLAMA_MODELS: dict[str, Shape] = {
    "models": [
        _plain(
            "name model modified_at expires_at size size_vram digest context_length",
            details=_DETAILS,
            capabilities=[scalar],
        )
    ]
}
_LISTED_MODEL = _plain(
    "id object created owned_by type display_name created_at parent max_model_len context_length context_window "
    "max_context_length max_input_tokens max_output_tokens max_completion_tokens max_tokens",
    meta=_plain("n_ctx n_ctx_train"),
)
_OLLAMA_EMBEDDING = _by_rule("model keep_alive truncate dimensions", options=_by_rule(_RUNNER))

CHAT, MESSAGES, MODELS = "/v1/chat/completions", "/v1/messages", "/v1/models"
ROUTES: dict[str, GuardedRoute] = {
    CHAT: GuardedRoute(
        api="chat",
        request=_COMPLETING
        | _by_rule(
            f"{_TEMPLATE} top_logprobs parallel_tool_calls verbosity modalities",
            messages=[_CHAT_MESSAGE],
            tools=_TOOLS,
            tool_choice=ByType({"function": {"function": _plain("name")}}),
            reasoning=_plain("effort"),
            thinking=_plain("type effort budget_tokens"),
        ),
        reply=_COMPLETED,
        required="choices",
        length_fields=("max_tokens", "max_completion_tokens"),
    ),
    "/v1/completions": GuardedRoute(
        api="completions",
        request=_COMPLETING | _by_rule("prompt suffix echo"),
        reply=_COMPLETED,
        required="choices",
        length_fields=("max_tokens", "max_completion_tokens"),
    ),
    "/v1/responses": GuardedRoute(
        api="responses",
        request=_RESPONDING,
        reply=_RESPONSE | _RESPONSE_EVENT,
        length_fields=("max_output_tokens", "max_tokens"),
    ),
    MESSAGES: GuardedRoute(
        api="messages",
        request=_MESSAGING,
        reply=_MESSAGE | _MESSAGE_EVENT,
        required="type",
        length_fields=("max_tokens",),
    ),
    "/v1/messages/count_tokens": GuardedRoute(api="messages", request=_MESSAGING, reply=_plain("input_tokens")),
    "/v1/embeddings": GuardedRoute(
        api="chat",
        request=_by_rule("model user encoding_format dimensions", input=[[scalar]]),
        reply=_plain("object model", data=[_plain("object index", embedding=[scalar])], usage=_counts),
        required="data",
        embeds=True,
    ),
    MODELS: GuardedRoute(api="chat", reply={"data": [_LISTED_MODEL]}, required="data"),
    "/api/chat": GuardedRoute(
        api="ollama",
        request=_OLLAMA | _by_rule("", messages=[_OLLAMA_MESSAGE], tools=_TOOLS),
        reply=_OLLAMA_REPLY,
        required="done",
        length_fields=("num_predict",),
    ),
    "/api/generate": GuardedRoute(
        api="ollama",
        request=_OLLAMA | _by_rule("suffix raw images context", prompt=scalar, system=scalar),
        reply=_OLLAMA_REPLY,
        required="done",
        length_fields=("num_predict",),
    ),
    "/api/embed": GuardedRoute(
        api="ollama",
        request=_OLLAMA_EMBEDDING | {"input": [scalar]},
        reply=_plain("model total_duration load_duration prompt_eval_count", embeddings=[[scalar]]),
        embeds=True,
    ),
    "/api/embeddings": GuardedRoute(
        api="ollama", request=_OLLAMA_EMBEDDING | {"prompt": scalar}, reply={"embedding": [scalar]}, embeds=True
    ),
    "/api/show": GuardedRoute(
        api="ollama",
        request=_plain("model name"),
        reply=_plain(
            "modified_at",
            capabilities=[scalar],
            details=_DETAILS,
            model_info=_model_info,
            parameters=_sizing_parameters,
        ),
    ),
    "/api/tags": GuardedRoute(api="ollama", reply=_OLLAMA_MODELS, required="models"),
    "/api/ps": GuardedRoute(api="ollama", reply=_OLLAMA_MODELS, required="models"),
    "/api/version": GuardedRoute(api="ollama", reply=_plain("version"), required="version"),
}
