"""The requests and responses that gateways log, and the conversations that chat tools export."""

from collections.abc import Mapping
from typing import Any

from holdback.data.cells import UnusableRowError, as_text, decode_cell, field_at, is_empty, plain_keys
from holdback.data.conversations import is_conversation, is_turn
from holdback.data.layouts import REQUEST_COLUMNS, RESPONSE_COLUMNS

_WRAPPERS = ("body", "json", "payload", "data", "kwargs", "chat", "snapshot", "inputbodyjson", "outputbodyjson")
"""The fields in which loggers keep a body, beside its headers and times."""
_MAX_DEPTH = 3
_BESIDE_REQUEST = ("system", "system_instruction", "systeminstruction", "tools", "functions")
_REDACTED = "redacted-by-litellm"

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


def find_response(row: Mapping[str, object]) -> Turns | None:
    """The answer in a response column, or in the row itself where a logger merged the two bodies."""
    fields = plain_keys(dict(row))
    places = [fields[name] for name in RESPONSE_COLUMNS if name in fields]
    if "choices" in fields:
        places.append({"choices": decode_cell(fields["choices"])})
    return next((answer for answer in map(read_response, places) if answer is not None), None)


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


def read_response(value: object, depth: int = 0) -> Turns | None:
    """The turns of a response's answer. None if it is no response, as when a model's own answer is JSON."""
    decoded = decode_cell(value)
    if chunks := _chunks(decoded):
        return _streamed(chunks)
    if isinstance(decoded, list):
        return _first_choice(decoded)
    if not isinstance(decoded, dict):
        return None
    if isinstance(field_at(decoded, ("error", "message")), str):
        raise UnusableRowError("the request failed")
    if turns := _answer_in(plain_keys(decoded)):
        if _REDACTED in (turn.get("content") for turn in turns):
            raise UnusableRowError("the log holds no text, since it was redacted")
        return turns
    inside = (read_response(plain_keys(decoded).get(key), depth + 1) for key in _WRAPPERS if depth < _MAX_DEPTH)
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


def _answer_in(body: dict[str, Any]) -> Turns | None:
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
    if isinstance(value, str) and value.lstrip().startswith(("data: {", "event: ")):
        lines = (line.removeprefix("data:") for line in value.split("\n") if line.startswith("data:"))
        return _objects([decode_cell(line) for line in lines])
    chunks = _objects(value)
    return chunks if any(isinstance(field_at(chunk, ("choices", "0", "delta")), dict) for chunk in chunks) else []


def _streamed(chunks: Turns) -> Turns:
    if any(chunk.get("error") for chunk in chunks):
        raise UnusableRowError("the request failed")
    pieces = []
    for chunk in chunks:
        choices = [choice for choice in _objects(chunk.get("choices")) if not choice.get("index")]
        # Anthropic's events have a delta of their own.
        piece = field_at(choices, ("0", "delta", "content")) or field_at(chunk, ("delta", "text"))
        if isinstance(piece, str):
            pieces.append(piece)
    return [_said("".join(pieces))]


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
