"""The requests and responses that gateways log, and the conversations that chat tools export."""

import re
from collections.abc import Mapping
from typing import Any

from holdback.data.cells import UnusableRowError, as_text, decode_cell, field_at, is_empty, plain_keys
from holdback.data.conversations import is_conversation, is_turn
from holdback.data.labels import reports_failure
from holdback.data.layouts import REQUEST_COLUMNS, RESPONSE_COLUMNS

_WRAPPERS = ("body", "json", "payload", "data", "kwargs", "chat", "snapshot", "inputbodyjson", "outputbodyjson")
"""The fields in which loggers keep a body, beside its headers and times."""
_MAX_DEPTH = 3
_BESIDE_REQUEST = ("system", "system_instruction", "systeminstruction", "tools", "functions")
_REDACTED = "redacted-by-litellm"
_REDACTED_REASON = "the log holds no text, since it was redacted"
_FAILED_REASON = "the request failed"
_API_OBJECTS = ("chat.completion", "chat.completion.chunk", "text_completion", "response", "list", "error")
_EVENTS = re.compile(r"\s*(:.*\s+)*(data: ?\{|event: ?[\w.]+\s+data:)")
"""Server-sent events, which may open with comments."""
_PROTOCOL_TEXT = re.compile(r'\s*(\[?\s*\{\s*"|<!doctype html|<html)', re.IGNORECASE)
"""JSON that was cut or is in lines, and a proxy's error page."""

Turns = list[dict[str, Any]]


def is_log_entry(row: Mapping[str, object]) -> bool:
    """Whether the object is one exchange or conversation, and no holder of many rows."""
    try:
        return "chat_messages" in row or find_request(row) is not None
    except UnusableRowError:
        return False


def find_request(row: Mapping[str, object]) -> dict[str, Any] | None:
    fields = plain_keys(dict(row))
    places = [dict(row), *(fields[name] for name in REQUEST_COLUMNS if name in fields)]
    return next((request for request in map(read_request, places) if request and "messages" in request), None)


def find_response(row: Mapping[str, object], *, to_request: bool) -> Turns | None:
    """The answer in a response column, or in the row itself where a logger merged the two bodies."""
    fields = plain_keys(dict(row))
    for name in RESPONSE_COLUMNS:
        # Beside bare messages, a `completion` is a data set's column rather than a log's.
        if name in fields and (to_request or name != "completion" or is_response(fields[name])):
            check_succeeded(row, fields[name])
            if answer := answer_in(fields[name], to_request=to_request):
                return answer
    return _first_choice(decode_cell(fields.get("choices")))


def check_succeeded(entry: Mapping[str, object], response: object) -> None:
    if reports_failure(entry) or isinstance(field_at(response, ("error", "message")), str):
        raise UnusableRowError(_FAILED_REASON)
    if response == _REDACTED:
        raise UnusableRowError(_REDACTED_REASON)


def request_in(prompt: object, column: str, completion: object) -> dict[str, Any] | None:
    """None for a prompt that is text, even JSON with a request's fields, unless the row shows that it is a log's."""
    request = read_request(prompt)
    if request is None or not isinstance(prompt, str):
        return request
    if column in REQUEST_COLUMNS and column != "input":
        return request
    answer = decode_cell(completion)
    if is_response(completion) or is_turn(answer) or is_conversation(answer):
        return request
    holds_turns = "messages" in request and not isinstance(field_at(prompt, ("input",)), str)
    return request if holds_turns and column not in ("prompt", "question") else None


def is_response(value: object) -> bool:
    """Whether a field is a server's response by its own look. Text that is other JSON is a model's answer."""
    decoded = decode_cell(value)
    if _chunks(decoded):
        return True
    if not isinstance(value, str):
        return isinstance(value, dict | list) and not is_turn(value) and not is_conversation(value)
    if not isinstance(decoded, dict):
        return False
    body = plain_keys(decoded)
    if body.get("object") in _API_OBJECTS and not body.keys().isdisjoint(("id", "model", "usage", "code")):
        return True
    if "model" in body and "done" in body:
        return True
    holders = (("choices", "0", "message"), ("candidates", "0", "content"), ("output", "message"))
    if any(is_turn(field_at(body, path)) for path in holders):
        return True
    return "usage" in body and "choices" in body


def answer_in(value: object, *, to_request: bool) -> Turns | None:
    """None if the field is the answer as it stands. What follows a logged request is never taken for text unread."""
    if not to_request and not is_response(value):
        return None
    if answer := _read_response(value):
        return answer
    decoded = decode_cell(value)
    if not to_request or is_empty(value) or is_turn(decoded) or is_conversation(decoded):
        return None
    if isinstance(decoded, dict | list) or _PROTOCOL_TEXT.match(str(value)) or _EVENTS.match(str(value)):
        raise UnusableRowError("the response holds no answer that holdback can read")
    return None


def read_request(value: object, depth: int = 0) -> dict[str, Any] | None:
    """The `messages` or the `prompt` of a request, with its system prompt and tools. None if it is no request."""
    if not isinstance(decoded := decode_cell(value), dict):
        return None
    body = plain_keys(decoded)
    beside = {key: body[key] for key in _BESIDE_REQUEST if key in body}
    if turns := _exported_branch(body):
        return {"messages": turns, **beside}
    for key in ("messages", "contents"):
        if is_conversation(body.get(key)):
            return {"messages": body[key], **beside}
    if isinstance(contents := body.get("contents"), list) and field_at(contents, ("0", "parts")):
        # Gemini lets a single question go without a role.
        return {"messages": [{"role": "user", **turn} for turn in _objects(contents)], **beside}
    if depth < _MAX_DEPTH:
        for key in _WRAPPERS:
            if request := read_request(body.get(key), depth + 1):
                return request
    # Without a model's name, an object with a `prompt` or an `input` may be the text of a task.
    if "model" in body and isinstance(body.get("prompt"), str):
        return {"prompt": body["prompt"]}
    if "model" in body and isinstance(asked := body.get("input"), str | list):
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        return {"messages": turns, "system": body.get("instructions"), **beside}
    return None


def _read_response(value: object, depth: int = 0) -> Turns | None:
    decoded = decode_cell(value)
    if chunks := _chunks(decoded):
        return _streamed(chunks)
    if isinstance(decoded, list):
        return _first_choice(decoded)
    if not isinstance(decoded, dict):
        return None
    if decoded.get("error") or decoded.get("object") == "error":
        raise UnusableRowError(_FAILED_REASON)
    if turns := _answer_of_body(plain_keys(decoded)):
        if _REDACTED in (turn.get("content") for turn in turns):
            raise UnusableRowError(_REDACTED_REASON)
        return turns
    inside = (_read_response(plain_keys(decoded).get(key), depth + 1) for key in _WRAPPERS if depth < _MAX_DEPTH)
    return next(filter(None, inside), None)


def with_answer(turns: object, answer: Turns) -> object:
    """Some loggers add the answer to the messages too."""
    if not isinstance(turns, list) or not turns:
        return turns
    last = turns[-1] if isinstance(turns[-1], dict) else {}
    repeated = all(last.get(key) == answer[-1].get(key) for key in ("role", "content"))
    return turns if repeated else [*turns, *answer]


def named_turns(turns: object) -> object:
    """Turns that have a `sender` and a `text`, as Claude and LibreChat export them, with a role and content."""
    if not isinstance(turns, list):
        return turns
    return [_named_turn(turn) if isinstance(turn, dict) and not is_turn(turn) else turn for turn in turns]


def _named_turn(turn: dict[str, Any]) -> dict[str, Any]:
    if "sender" not in turn:
        return turn
    role = turn["sender"]
    if "isCreatedByUser" in turn:
        role = "user" if turn["isCreatedByUser"] else "assistant"
    return {**turn, "role": role, "content": turn.get("text") or turn.get("content")}


def _answer_of_body(body: dict[str, Any]) -> Turns | None:
    if turns := _first_choice(body.get("choices")):
        return turns
    # Anthropic's body is the turn; Ollama's and Bedrock's hold it, and Gemini's holds several.
    for path in ((), ("message",), ("output", "message"), ("candidates", "0", "content")):
        turn = field_at(body, path)
        if is_turn(turn) and turn.get("role") in ("assistant", "model"):
            return [turn]
    if body.get("object") == "response":
        return [item for item in _objects(body.get("output")) if _is_said(item)] or [_said(None)]
    if "done" in body and "model" in body and "response" in body:
        return [_said(body["response"])]
    return None


def _first_choice(choices: object) -> Turns | None:
    choice = next(iter(_objects(choices)), {})
    if is_turn(choice.get("message")):
        return [choice["message"]]
    if "text" in choice and ("finish_reason" in choice or "index" in choice):
        return [_said(choice["text"])]
    return None


def _is_said(item: dict[str, Any]) -> bool:
    """Of the Responses API's items, leaves out the server's own tools and reasoning that it keeps to itself."""
    if item.get("type") == "reasoning":
        return not is_empty(item.get("summary") or item.get("content"))
    return item.get("type") in ("message", "function_call")


def _chunks(value: object) -> Turns:
    """The events of a streamed response, kept as a list or as they were sent."""
    if isinstance(value, str) and _EVENTS.match(value):
        lines = [line.removeprefix("data:") for line in value.split("\n") if line.startswith("data:")]
        value = [decode_cell(line) for line in lines]
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        value = [decode_cell(line) for line in value.split("\n")]
    chunks = _objects(value)
    return chunks if any(_text_of_chunk(chunk) is not None for chunk in chunks) else []


def _text_of_chunk(chunk: dict[str, Any]) -> str | None:
    choices = [choice for choice in _objects(chunk.get("choices")) if not choice.get("index")]
    parts = _objects(field_at(chunk, ("candidates", "0", "content", "parts")))
    if parts:  # Gemini
        return "".join(str(part.get("text", "")) for part in parts if not part.get("thought"))
    if "model" in chunk and "done" in chunk:  # Ollama
        text = chunk.get("response", field_at(chunk, ("message", "content")))
    elif chunk.get("type") == "response.output_text.delta":
        text = chunk.get("delta")
    elif chunk.get("object") == "text_completion":
        text = field_at(choices, ("0", "text"))
    elif choices:
        text = field_at(choices, ("0", "delta", "content"))
    else:  # Anthropic
        text = field_at(chunk, ("delta", "text"))
    return text if isinstance(text, str) else None


def _streamed(chunks: Turns) -> Turns:
    if any(chunk.get("error") for chunk in chunks):
        raise UnusableRowError(_FAILED_REASON)
    return [_said("".join(_text_of_chunk(chunk) or "" for chunk in chunks))]


def _exported_branch(body: dict[str, Any]) -> Turns:
    """Chat tools keep every edit and retry in a tree. The conversation is the branch that the user was left on."""
    if isinstance(mapping := decode_cell(body.get("mapping")), dict):  # ChatGPT
        nodes = _branch(mapping, body.get("current_node"), "parent")
        turns = [_chatgpt_turn(message) for message in _objects([node.get("message") for node in nodes])]
        return [turn for turn in turns if turn]
    history = body.get("history")
    if isinstance(history, dict) and isinstance(history.get("messages"), dict):  # Open WebUI
        return _branch(history["messages"], history.get("currentId"), "parentId")
    return []


def _branch(nodes: dict[str, Any], leaf: object, parent: str) -> Turns:
    branch: Turns = []
    while isinstance(leaf, str) and isinstance(node := nodes.get(leaf), dict):
        if len(branch) == len(nodes):
            raise UnusableRowError("messages that are each other's parents")
        branch.append(node)
        leaf = node.get(parent)
    return branch[::-1]


def _chatgpt_turn(message: dict[str, Any]) -> dict[str, Any] | None:
    """None for what the user did not see, such as the exchanges with tools."""
    role, parts = field_at(message, ("author", "role")), field_at(message, ("content", "parts"))
    if role == "tool" or message.get("recipient", "all") != "all" or not parts or parts == [""]:
        return None
    return {"role": as_text(role, "role"), "content": parts}


def _said(text: object) -> dict[str, Any]:
    return {"role": "assistant", "content": text}


def _objects(value: object) -> Turns:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
