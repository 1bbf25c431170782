"""Chats in OpenAI's, ShareGPT's, Anthropic's and Gemini's forms, as one kind of message."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from holdback.data.cells import (
    UnusableRowError,
    as_json,
    as_text,
    check_length,
    decode_cell,
    is_empty,
    plain_keys,
    required_text,
)
from holdback.data.labels import UnwantedRowError, is_unwanted_turn
from holdback.data.layouts import plain_name

_SYSTEM = ("system", "system_prompt", "system_instruction", "systeminstruction")
_ANSWERS = ("chosen", "response", "completion", "output")
BESIDE_MESSAGES = {*_SYSTEM, *_ANSWERS, "tools", "functions", "history"}
"""Columns that belong to a row's conversation."""
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_call_output", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call", "tool_calls"), "call"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thought", "tool_plan")


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """JSON, unless the file had something else."""
    id: str = ""


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    name: str = ""
    """Of the speaker, or of the tool that answers."""
    call_id: str = ""


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: str = ""
    """A JSON list in OpenAI's form."""

    @property
    def characters(self) -> int:
        texts = (text for m in self.messages for text in (m.role, m.content, m.reasoning, m.name, m.call_id))
        calls = (text for message in self.messages for call in message.calls for text in call)
        return sum(map(len, texts)) + sum(map(len, calls)) + len(self.tools)

    def before_answer(self) -> "Conversation":
        last = max(index for index, message in enumerate(self.messages) if message.role == "assistant")
        return replace(self, messages=self.messages[:last])


def is_turn(value: object) -> bool:
    keys = {plain_name(str(key)) for key in value} if isinstance(value, dict) else set()
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint(("content", "parts", "tool_calls")))


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def as_turns(value: object, role: str) -> list[Any]:
    """A field that holds several turns, one turn, or the text that `role` says."""
    decoded = decode_cell(value)
    if is_conversation(decoded):
        return list(decoded)
    return [decoded] if is_turn(decoded) else [{"role": role, "content": required_text(value, role + " text")}]


def read_conversation(turns: object, row: Mapping[str, object]) -> Conversation:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UnusableRowError("no messages" if is_empty(turns) else "the messages are not a list of turns")
    beside = {key: value for key, value in plain_keys(dict(row)).items() if not is_empty(value)}
    messages = _messages(turns)
    if _awaits_answer(messages) and (answer := _answer_beside(row)):
        repeats_the_turns = _messages(answer)[: len(messages)] == messages
        turns = answer if repeats_the_turns else turns + answer
        messages = _messages(turns)
    if len(wanted := _without_unwanted_end(turns)) < len(turns):
        messages = _messages(wanted)
    if (system := next(filter(None, map(beside.get, _SYSTEM)), None)) and all(m.role != "system" for m in messages):
        messages[:0] = _messages([{**(system if isinstance(system, dict) else {"content": system}), "role": "system"}])
    if not all(message.content or message.calls or message.reasoning or message.role == "tool" for message in messages):
        raise UnusableRowError("a message without text")
    if all(message.role != "assistant" for message in messages):
        raise UnusableRowError("no assistant turn")
    # Some servers' logs keep the tools in the system message.
    inside = (plain_keys(turn).get(key) for turn in turns[:1] for key in ("tools", "functions"))
    tools = beside.get("tools") or beside.get("functions") or next(filter(None, inside), None)
    conversation = Conversation(tuple(messages), _tools(tools))
    check_length(conversation.characters)
    return conversation


def _answer_beside(row: Mapping[str, object]) -> list[Any]:
    columns = {plain_name(str(key)): value for key, value in row.items() if not isinstance(value, bool)}
    answers = [columns[name] for name in _ANSWERS if name in columns]
    if answers and all(map(is_empty, answers)):
        # An earlier answer among the messages must not stand in for it.
        raise UnusableRowError("no answer")
    return next((as_turns(answer, "assistant") for answer in answers if not is_empty(answer)), [])


def _without_unwanted_end(turns: list[Any]) -> list[Any]:
    """Up to the last answer that is wanted. An unwanted one before it stays, since later turns refer to it."""
    answers = [index for index, turn in enumerate(turns) if _role_of(plain_keys(turn)) in ("assistant", "call")]
    wanted = [index for index in answers if not is_unwanted_turn(turns[index])]
    if answers and not wanted:
        raise UnwantedRowError
    return turns if wanted[-1:] == answers[-1:] else turns[: wanted[-1] + 1]


def _role_of(turn: Mapping[str, object]) -> str:
    written = required_text(turn.get("role", turn.get("from", turn.get("type"))), "role").lower()
    return _ROLES.get(plain_name(written), written)


def _awaits_answer(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].role != "assistant"


def _messages(turns: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for message in (message for turn in turns for message in _read_turn(turn)):
        last = messages[-1] if messages else Message("", "")
        # Some forms give the reasoning, the text and each call of one answer a turn of their own.
        goes_on = message.role == "call" or (message.role == "assistant" and not (last.content or last.calls))
        if last.role == "assistant" and goes_on and (message.role == "call" or last.reasoning):
            content, calls = last.content or message.content, last.calls + message.calls
            messages[-1] = last._replace(content=content, reasoning=last.reasoning + message.reasoning, calls=calls)
        elif message.role != "system" or message.content:
            messages.append(message._replace(role="assistant") if message.role == "call" else message)
    return messages


def _read_turn(raw: object) -> Iterator[Message]:
    if not isinstance(raw, dict):
        raise UnusableRowError("the messages are not a list of turns")
    turn = plain_keys(raw)
    role = _role_of(turn)
    content = next((turn[key] for key in ("content", "value", "parts", "output", "refusal") if key in turn), None)
    reasoning = next((_joined(turn[key]) for key in _REASONING if not is_empty(turn.get(key))), "")
    if role == "reasoning":
        yield Message("assistant", "", _joined(content or turn.get("summary")))
    elif role == "call":
        thought, _, rest = content.rpartition("</think>") if isinstance(content, str) else ("", "", content or turn)
        thought = as_text(thought, "reasoning").strip().removeprefix("<think>").strip()
        try:
            yield Message("call", "", thought or reasoning, _calls(rest))
        except UnusableRowError:
            yield Message("assistant", required_text(content, "content"))
    elif role == "tool":
        yield _result(turn, content)
    else:
        texts, calls, results = [], _calls(turn.get("tool_calls") or turn.get("function_call")), []
        for part in content if isinstance(content, list) else [content]:
            fields = plain_keys(part) if isinstance(part, dict) else {"text": part}
            kind, wrapped = fields.get("type"), fields.get("functionresponse") or fields.get("toolresult")
            if kind in ("thinking", "reasoning") or fields.get("thought") is True:
                reasoning += _joined(fields.get("thinking") or fields.get("reasoning") or fields.get("text"))
            elif (call := fields.get("functioncall") or fields.get("tooluse")) or kind in ("tool_use", "tool_call"):
                calls += _calls(call or fields)
            elif kind == "tool_result" or isinstance(wrapped, dict):
                result = wrapped if isinstance(wrapped, dict) else fields
                results.append(_result(result, result.get("content", result.get("response"))))
            elif "text" in fields or "refusal" in fields:
                texts.append(as_text(fields.get("text", fields.get("refusal")), "content"))
            else:
                raise UnusableRowError("a message with a part that is not text")
        yield from results
        if texts or not results:
            yield Message(role, "\n".join(texts).strip(), reasoning, calls, as_text(turn.get("name"), "name"))


def _joined(value: object) -> str:
    parts = value if isinstance(value, list) else [value]
    texts = (part.get("text", part.get("summary")) if isinstance(part, dict) else part for part in parts)
    return "\n".join(as_text(text, "reasoning") for text in texts).strip()


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and (part.get("type") == "text" or part.keys() == {"text"})


def _result(fields: Mapping[str, Any], content: object) -> Message:
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        content = _joined(content)
    text = as_json(content) if isinstance(content, list | dict) else as_text(content, "content").strip()
    call_id = next(filter(None, map(fields.get, ("tool_call_id", "tool_use_id", "call_id", "toolUseId"))), None)
    return Message("tool", text, name=as_text(fields.get("name"), "name"), call_id=as_text(call_id, "call id"))


def _objects(value: object, what: str) -> list[dict[str, Any]]:
    decoded = decode_cell(value)
    if is_empty(decoded):
        return []
    items = decoded if isinstance(decoded, list) else [decoded]
    objects = [decode_cell(item) for item in items]
    if not all(isinstance(item, dict) for item in objects):
        raise UnusableRowError(f"{what} that are not JSON objects")
    return [{key: field for key, field in item.items() if field is not None} for item in objects]


def _calls(value: object) -> tuple[ToolCall, ...]:
    calls = []
    for call in _objects(value, "tool calls"):
        function = next(iter(_objects(call.get("function") or call.get("custom"), "tool calls")), call)
        given: object = next(
            (function[key] for key in ("arguments", "input", "args", "parameters") if key in function), {}
        )
        arguments = as_text(given, "arguments") if isinstance(given, str) else as_json(given)
        name = required_text(function.get("name"), "name in a tool call")
        call_id = call.get("call_id") or call.get("id") or call.get("toolUseId")
        calls.append(ToolCall(name, arguments, as_text(call_id, "call id")))
    return tuple(calls)


def _tools(value: object) -> str:
    tools = []
    for tool in _objects(value, "tools"):
        for function in _objects(tool.get("function") or tool.get("functionDeclarations") or tool, "tools"):
            described = {"parameters" if k == "input_schema" else k: v for k, v in function.items() if k != "type"}
            tools.append({"type": "function", "function": described} if "name" in function else tool)
    return as_json(tools) if tools else ""
