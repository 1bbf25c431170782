"""Answering Anthropic's Messages API from a server's chat route, where it takes a `logit_bias`."""

import json
from collections.abc import Iterator
from typing import Any

from holdback.guarding.asgi import Json, Refusal, Scope, Send
from holdback.guarding.options import GuardPolicy
from holdback.guarding.replies import GuardedReply
from holdback.guarding.requests import Admitted, admit
from holdback.guarding.routes import CHAT, ROUTES

_SAME_IN_CHAT = (
    *("model", "stream", "max_tokens", "temperature", "top_p", "top_k", "seed"),
    *("cache_salt", "chat_template_kwargs"),
)
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


def as_chat(request: Admitted, policy: GuardPolicy, key: bytes) -> Admitted:
    """The result has passed every check of the chat route too."""
    try:
        body = _chat_body(request.body)
    except (TypeError, LookupError, AttributeError):
        message = "A message, a block or a tool lacks a field of the Messages API, or has one of the wrong type."
        raise Refusal(400, "invalid_value", message) from None
    chat = admit(body, ROUTES[CHAT], policy, key)
    chat.dropped = request.dropped + chat.dropped
    chat.changed = list(dict.fromkeys(request.changed + chat.changed))
    return chat


def _chat_body(asked: Json) -> Json:
    body = {name: asked[name] for name in _SAME_IN_CHAT if name in asked}
    body["messages"] = [{"role": "system", "content": _text_of(asked["system"])}] if asked.get("system") else []
    for message in asked["messages"]:
        body["messages"] += _chat_messages(message)
    body["stop"] = asked.get("stop_sequences")
    if asked.get("stream"):
        body["stream_options"] = {"include_usage": True}
    if asked.get("tools"):
        body |= _chat_tools(asked["tools"], asked.get("tool_choice", {}))
    thinking = asked.get("thinking", {})
    if thinking.get("type") == "enabled":
        body["thinking_budget_tokens"] = thinking.get("budget_tokens")
    output = asked.get("output_config", {})
    body["reasoning_effort"] = output.get("effort")
    if output.get("format"):
        schema = {"name": "output", "schema": output["format"]["schema"]}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return body


def _chat_tools(tools: list[Json], choice: Json) -> Json:
    if choice.get("type") == "tool":
        # Not every server takes a tool's name as the choice.
        tools = [tool for tool in tools if tool["name"] == choice["name"]]
        if not tools:
            raise Refusal(400, "invalid_value", "tool_choice must name one of the tools.", "tool_choice")
    functions = [
        {"name": tool["name"], "description": tool.get("description") or "", "parameters": tool.get("input_schema", {})}
        for tool in tools
    ]
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": _TOOL_CHOICES[choice["type"]] if choice else None,
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
    }


def _chat_messages(message: Json) -> list[Json]:
    """Each tool's result is a message of its own, and comes first."""
    if isinstance(message["content"], str):
        return [message]
    results: list[Json] = []
    parts: list[Json] = []
    own: Json = {}
    for block in message["content"]:
        if block["type"] == "tool_result":
            content = block.get("content") or ""
            results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": _result_content(content)})
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {}, ensure_ascii=False)}
            own.setdefault("tool_calls", []).append({"id": block["id"], "type": "function", "function": function})
        elif block["type"] == "thinking":
            own["reasoning_content"] = own.get("reasoning_content", "") + block["thinking"]
        elif block["type"] != "redacted_thinking":
            parts.append(_chat_part(block))
    if results and not parts and not own:
        return results
    return [*results, {"role": message["role"], "content": parts or "", **own}]


def _result_content(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = [_chat_part(block) for block in content]
    return _text_of(parts) if all(part["type"] == "text" for part in parts) else parts


def _chat_part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] == "tool_reference":
        return {"type": "text", "text": block.get("tool_name") or block["name"]}
    source = block["source"]
    if source["type"] == "text":
        return {"type": "text", "text": source["data"]}
    url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"file_data": url, "filename": block.get("title") or "document"}}


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(block["text"] for block in content)


class MessagesReply(GuardedReply):
    """Takes the chat route's replies, once they are checked and counted, and sends them in Anthropic's shape."""

    def __init__(self, scope: Scope, send: Send) -> None:
        super().__init__(scope, send, "messages")
        self.finish = self._whole_message
        self._started = False
        self._blocks = 0
        self._open_block: str | None = None
        """What the last block holds, while more may come: `thinking`, `text`, or a call's number."""
        self._called = False
        self._last_choice: Json = {}

    def framed(self, item: Json) -> bytes:
        events = [item] if item.get("type") == "error" else self._events(item)
        return b"".join(map(super().framed, events))

    def last_events(self) -> bytes:
        ending = {"type": "message_delta", "delta": _stop(self._last_choice, self._called), "usage": self._usage()}
        return b"".join(map(super().framed, [*self._end_block(), ending, {"type": "message_stop"}]))

    def _whole_message(self, completion: Json) -> Json:
        (choice,) = completion["choices"]
        said = choice["message"]
        blocks: list[Json] = []
        if reasoning := _reasoning(said):
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
        if said.get("content"):
            blocks.append({"type": "text", "text": _text_of(said["content"])})
        for call in said.get("tool_calls") or ():
            blocks.append(_call_block(call) | {"input": _arguments(call["function"].get("arguments"))})
        stop = _stop(choice, bool(said.get("tool_calls")))
        return _empty_message(completion) | {"content": blocks, **stop, "usage": self._usage()}

    def _events(self, chunk: Json) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": _empty_message(chunk)}
        for choice in chunk["choices"]:
            if choice.get("finish_reason"):
                self._last_choice = choice
            said = choice.get("delta") or {}
            if reasoning := _reasoning(said):
                yield from self._begin_block("thinking", {"type": "thinking", "thinking": "", "signature": ""})
                yield self._delta({"type": "thinking_delta", "thinking": reasoning})
            if said.get("content"):
                yield from self._begin_block("text", {"type": "text", "text": ""})
                yield self._delta({"type": "text_delta", "text": _text_of(said["content"])})
            for call in said.get("tool_calls") or ():
                self._called = True
                yield from self._begin_block(f"call {call.get('index', 0)}", _call_block(call))
                if arguments := (call.get("function") or {}).get("arguments"):
                    yield self._delta({"type": "input_json_delta", "partial_json": arguments})

    def _begin_block(self, holds: str, block: Json) -> Iterator[Json]:
        if holds != self._open_block:
            yield from self._end_block()
            yield {"type": "content_block_start", "index": self._blocks, "content_block": block}
            self._open_block = holds
            self._blocks += 1

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}

    def _end_block(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": self._blocks - 1}] if self._open_block else []

    def _usage(self) -> Json:
        counts = self.summed_usage()["usage"]
        return {"input_tokens": counts["prompt_tokens"], "output_tokens": counts["completion_tokens"]}


def _empty_message(completion: Json) -> Json:
    """The chat route counts only at the end."""
    return {
        "id": completion.get("id"),
        "type": "message",
        "role": "assistant",
        "model": completion.get("model"),
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


def _reasoning(said: Json) -> str | None:
    return said.get("reasoning_content") or said.get("reasoning")


def _call_block(call: Json) -> Json:
    return {"type": "tool_use", "id": call.get("id"), "name": (call.get("function") or {}).get("name"), "input": {}}


def _arguments(given: Any) -> Json:
    """Empty for a call that the limit cut short."""
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _stop(choice: Json, called: bool) -> Json:
    """vLLM and SGLang say which of the caller's texts ended an answer. llama.cpp does not."""
    sequence = choice.get("stop_reason") or choice.get("matched_stop")
    if isinstance(sequence, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
    reason = _STOP_REASONS.get(choice.get("finish_reason", ""), "tool_use" if called else "end_turn")
    return {"stop_reason": reason, "stop_sequence": None}
