"""Records as token ids."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from holdback.core.errors import first_line
from holdback.data.cells import UnusableRowError
from holdback.data.conversations import Conversation, Message
from holdback.data.records import Record

# Several times what a token covers in ordinary text.
_CHARACTERS_PER_TOKEN = 16
_SPARE_TOKENS = 64


@dataclass(frozen=True)
class Example:
    ids: tuple[int, ...]
    """At least two tokens, at most the limit, never padded."""
    answer_start: int
    """Where the answer or last assistant turn begins; 0 for plain text, or if the cut removed it."""
    source: int = 0
    """Index into Corpus.summaries."""


def count_tokens(examples: Iterable[Example]) -> int:
    return sum(len(example.ids) for example in examples)


class Encoded(NamedTuple):
    example: Example
    was_cut: bool
    dropped: Sequence[str]
    """The kinds of part that the chat template did not write."""
    lacked_template: bool


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    max_tokens: int
    instructions_as_chat: bool = False

    @property
    def characters_read(self) -> int:
        """How much of a text is tokenised, as a rule."""
        return (self.max_tokens + _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN

    def encode(self, record: Record, source: int) -> Encoded:
        templated = bool(getattr(self.tokenizer, "chat_template", None))
        chat = record.conversation if record.shape == "chat" or (self.instructions_as_chat and templated) else None
        dropped: Sequence[str] = ()
        if chat is None:
            prompt, text, templated = record.prompt, record.prompt + record.answer, False
        elif templated:
            earlier = chat.before_answer()
            prompt = _render(self.tokenizer, earlier, add_generation_prompt=True) if earlier.messages else ""
            text, dropped = _render(self.tokenizer, chat), _dropped(self.tokenizer, chat)
        else:
            prompt, text = "\n".join([*_plain_lines(chat.before_answer()), "Assistant:"]), "\n".join(_plain_lines(chat))
        # A template writes its own special tokens.
        ids = self._leading_ids(text, special_tokens=not templated)
        if len(ids) < 2:
            raise UnusableRowError("fewer than two tokens")
        kept = tuple(ids[: self.max_tokens])
        # The prompt's last token can merge with the answer's first, so its length alone would be off.
        start = _shared_length(kept, self._leading_ids(prompt, special_tokens=not templated)) if prompt else 0
        example = Example(kept, start if start < len(kept) else 0, source)
        return Encoded(example, len(ids) > len(kept), dropped, chat is not None and not templated)

    def _leading_ids(self, text: str, *, special_tokens: bool) -> list[int]:
        """All of the ids, or well over the limit: tokenising a whole book for its first page is slow."""
        length = self.characters_read
        while True:
            encoded = self.tokenizer(text[:length], add_special_tokens=special_tokens, verbose=False)
            ids: list[int] = encoded["input_ids"]
            if len(ids) >= self.max_tokens + _SPARE_TOKENS or length >= len(text):
                return ids
            length *= 4


def _render(tokenizer: Any, chat: Conversation, **options: bool) -> str:
    failures = []
    # Most templates want a call's arguments as an object, and some as its JSON.
    has_calls = any(message.calls for message in chat.messages)
    for parsed in [True, False] if has_calls else [True]:
        try:
            turns = [_turn(message, str(tokenizer.chat_template), parsed=parsed) for message in chat.messages]
            tools = {"tools": json.loads(chat.tools)} if chat.tools else {}
            return str(tokenizer.apply_chat_template(turns, tokenize=False, **tools, **options))
        # A template is a program, and can fail in any way on roles that it does not expect.
        except Exception as error:
            failures.append(first_line(error, 100))
    raise UnusableRowError(f"rejected by the chat template: {failures[0]}")


def _turn(message: Message, template: str, *, parsed: bool) -> dict[str, object]:
    calls = [
        {
            **({"id": call.id} if call.id else {}),
            "type": "function",
            "function": {"name": call.name, "arguments": json.loads(call.arguments) if parsed else call.arguments},
        }
        for call in message.calls
    ]
    optional = {"tool_calls": calls, "name": message.name, "tool_call_id": message.call_id}
    # Templates differ in their name for it.
    names = ["reasoning_content", *(name for name in ("reasoning", "thinking") if name in template)]
    extra = {key: value for key, value in (optional | dict.fromkeys(names, message.reasoning)).items() if value}
    return {"role": message.role, "content": message.content, **extra}


def _dropped(tokenizer: Any, chat: Conversation) -> list[str]:
    """Mark each part and look for the marks: a search for its own text would fail on escapes and repeats."""
    kinds: list[str] = []

    def mark(kind: str) -> str:
        kinds.append(kind)
        return f"zqx{len(kinds)}zqx"

    def marked(message: Message) -> Message:
        content = message.content
        if message.role == "assistant" and "</think>" in content:
            content = content.replace("</think>", f"{mark('reasoning')}</think>", 1)
        if content and (message.role not in ("user", "assistant") or message.calls):
            names = {"tool": "tool results", "system": "system messages", "assistant": "the text beside tool calls"}
            content += mark(names.get(message.role, "messages of other roles"))
        calls = tuple(call._replace(name=call.name + mark("tool calls")) for call in message.calls)
        return message._replace(content=content, reasoning=message.reasoning and mark("reasoning"), calls=calls)

    tools = json.loads(chat.tools or "[]")
    for tool in tools:
        if isinstance(function := tool.get("function"), dict) and "name" in function:
            function["name"] = f"{function['name']}{mark('tools')}"
    probe = Conversation(tuple(map(marked, chat.messages)), chat.tools and json.dumps(tools))
    written = set(_render(tokenizer, probe).lower().split("zqx")) if kinds else set()
    return sorted({kind for number, kind in enumerate(kinds, start=1) if str(number) not in written})


def _plain_lines(chat: Conversation) -> list[str]:
    lines = [f"Tools: {chat.tools}"] if chat.tools else []
    for message in chat.messages:
        calls = (f"{call.name}({call.arguments})" for call in message.calls)
        parts = (message.reasoning and f"<think>{message.reasoning}</think>", message.content, *calls)
        lines.append(f"{message.role.capitalize()}: " + "\n".join(filter(None, parts)))
    return lines


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))
