"""A row's fields, laid out as the text that a model reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase

from holdback.core.errors import InputError
from holdback.data import logs
from holdback.data.cells import UnusableRowError, as_text, decode_cell, field_at, is_empty, plain_keys, required_text
from holdback.data.conversations import Conversation, Message, as_turns, is_conversation, is_turn, read_conversation
from holdback.data.layouts import REQUEST_COLUMNS, ColumnRoles, plain_name
from holdback.data.reading import Reading


@dataclass(frozen=True, slots=True)
class Record:
    shape: str
    prompt: str = ""
    """Everything before the answer; empty for plain text."""
    answer: str = ""
    conversation: Conversation | None = None
    """The row as a conversation, where it can be one."""

    @property
    def characters(self) -> int:
        return len(self.prompt) + len(self.answer) + (self.conversation.characters if self.conversation else 0)

    def exchange(self) -> tuple[str, str]:
        """What was asked and what was answered. Of a multiple-choice answer, only the letter."""
        if self.shape == "chat" and self.conversation:
            asked = self.conversation.before_answer().messages
            answer = self.conversation.messages[len(asked)]
            return "\n".join(message.content for message in asked), answer.content or str(answer.calls)
        return self.prompt, self.answer.partition(".")[0] if self.shape == "choice" else self.answer


def build_record(row: Mapping[str, object], layout: ColumnRoles, reading: Reading) -> Record:
    record = _lay_out(row, layout, reading)
    if record.conversation and {m.role for m in record.conversation.messages} - {"system", "user", "assistant", "tool"}:
        reading.note("roles other than system, user, assistant and tool were kept as written")
    return record


def _lay_out(row: Mapping[str, object], layout: ColumnRoles, reading: Reading) -> Record:
    fields = {role: field_at(row.get(column), layout.paths.get(role, ())) for role, column in layout.columns.items()}
    match layout.shape:
        case "chat":
            return _logged_chat(decode_cell(fields["messages"]), row)
        case "choice":
            if layout.choice_columns:
                fields["choices"] = [row.get(column) for column in layout.choice_columns]
            return _choice(fields, layout, reading)
        case "alpaca":
            return _alpaca(fields, row)
        case "completion":
            return _exchange(fields["prompt"], fields["completion"], plain_name(layout.columns["prompt"]), row)
        case _:
            # A preference pair with no prompt of its own holds two whole conversations.
            if "chosen" in layout.columns["text"].lower() and is_conversation(turns := decode_cell(fields["text"])):
                return _chat(turns, row)
            return Record("text", answer=required_text(fields["text"], "text"))


def _chat(turns: object, row: Mapping[str, object]) -> Record:
    return Record("chat", conversation=read_conversation(turns, row))


def _logged_chat(turns: object, row: Mapping[str, object]) -> Record:
    """The messages may lie in a request or an export, and their answer in a response."""
    request = None if isinstance(turns, list) else logs.read_request(turns) or logs.find_request(row)
    answer = logs.find_response(row, to_request=request is not None)
    if request:
        turns, row = request.get("messages"), {**row, **request}
    turns = logs.named_turns(turns)
    return _chat(logs.with_answer(turns, answer) if answer else turns, row)


def _alpaca(fields: Mapping[str, object], row: Mapping[str, object]) -> Record:
    instruction = required_text(fields["instruction"], "instruction")
    output = required_text(fields["output"], "output")
    context = as_text(fields.get("input"), "input").strip()
    request = f"{instruction}\n\n{context}".strip()
    history = decode_cell(plain_keys(dict(row)).get("history"))
    if isinstance(history, list) and history and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        pairs = (zip(("user", "assistant"), pair, strict=True) for pair in [*history, [request, output]])
        return _chat([{"role": role, "content": text} for pair in pairs for role, text in pair], row)
    input_section = f"### Input:\n{context}\n\n" if context else ""
    return Record(
        "alpaca",
        prompt=f"### Instruction:\n{instruction}\n\n{input_section}### Response:\n",
        answer=output,
        conversation=Conversation((Message("user", request), Message("assistant", output))),
    )


def _exchange(prompt: object, completion: object, column: str, row: Mapping[str, object]) -> Record:
    """A prompt and its completion, either of which may be the body of a logged request or response."""
    request = logs.request_in(prompt, column, completion) or {}
    logs_messages = column in REQUEST_COLUMNS and is_conversation(decode_cell(prompt))
    if request or logs_messages or logs.is_response(completion):
        logs.check_succeeded(row, completion)
    answer = logs.answer_in(completion, to_request=bool(request))
    if "prompt" in request:
        return _completion(request["prompt"], answer[-1].get("content") if answer else completion, row)
    if request:
        prompt, row = request["messages"], {**row, **request}
    if answer:
        return _chat(logs.with_answer(prompt if request else as_turns(prompt, "user"), answer), row)
    return _completion(prompt, completion, row)


def _completion(prompt: object, completion: object, row: Mapping[str, object]) -> Record:
    if any(is_conversation(side) or is_turn(side) for side in map(decode_cell, (prompt, completion))):
        before, after = as_turns(prompt, "user"), as_turns(completion, "assistant")
        # The answer may repeat the turns before it.
        whole = after[: len(before)] == before or plain_keys(after[0]).get("role") in ("system", "user")
        return _chat(after if whole else before + after, row)
    start, end = required_text(prompt, "prompt"), required_text(completion, "completion")
    gap = as_text(prompt, "prompt").partition(start)[2] + as_text(completion, "completion").partition(end)[0]
    # Line breaks and indentation carry meaning; the spaces around a cell depend on who saved it.
    line_breaks = "\n" * gap.count("\n")
    indentation = gap.rpartition("\n")[2] if line_breaks else " "
    return Record("completion", prompt=start + line_breaks, answer=indentation + end)


def _choice(fields: Mapping[str, object], layout: ColumnRoles, reading: Reading) -> Record:
    question = required_text(fields["question"], "question")
    labels, choices = _labelled_choices(decode_cell(fields["choices"]))
    role = next(role for role in fields if role.startswith("answer"))
    answer = required_text(fields[role], "answer")
    index = _answer_index(answer, role, labels, choices, layout.columns[role].strip(), reading)
    if not 0 <= index < len(choices):
        raise UnusableRowError("the answer is none of the choices")
    lines = [f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False)]
    return Record("choice", prompt="\n".join([question, *lines, "Answer:"]), answer=f" {lines[index]}")


def _answer_index(answer: str, role: str, labels: list[str], choices: list[str], column: str, reading: Reading) -> int:
    """-1 if the answer is none of the choices. `labels` is empty unless the row has its own."""
    label, known = answer.strip("().").upper(), labels or list(ascii_uppercase[: len(choices)])
    by_label = known.index(label) if label in known else -1
    by_text = choices.index(answer) if answer in choices else -1
    if role == "answer_letter" or (by_label >= 0 and labels and role != "answer_text"):
        return by_label
    if role == "answer_text" or (role == "answer" and by_text >= 0 and reading.answers == "text"):
        return by_text
    if by_label >= 0:
        if by_text < 0:
            reading.answers = "letter"
        elif by_text != by_label and reading.answers is None:
            raise InputError(
                f"the answer {answer} is both the letter of one choice and the text of another",
                f"Pass --columns answer_letter={column} or --columns answer_text={column}.",
            )
        return by_label
    if (number := _whole_number(answer)) is None:
        reading.answers = reading.answers or ("text" if by_text >= 0 else None)
        return by_text
    if role == "answer_number":
        return number - 1
    _check_counted_from_zero(number, answer, choices, column)
    reading.note("numbered answers were counted from 0")
    return number


def _whole_number(text: str) -> int | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


def _check_counted_from_zero(index: int, answer: str, choices: list[str], column: str) -> None:
    # Skipping this row would hide that the other rows' answers are being misread too.
    if index == len(choices) or (index > len(choices) and answer in choices):
        raise InputError(
            f"the answer {answer} is not an index from 0 into {len(choices)} choices",
            f"Pass --columns answer_number={column} if answers count from 1, "
            f"or --columns answer_text={column} if they repeat the choice.",
        )


def _labelled_choices(value: object) -> tuple[list[str], list[str]]:
    labels: object = None
    if isinstance(value, dict):
        parts = plain_keys(value)
        if "text" in parts:
            labels, value = parts.get("label"), parts["text"]
        else:
            labels, value = list(parts), list(parts.values())
    if not isinstance(value, list):
        raise UnusableRowError("no choices" if is_empty(value) else "the choices are not a list")
    if value and all(isinstance(choice, dict) for choice in value):
        entries = [plain_keys(choice) for choice in value]
        labels, value = [entry.get("label") for entry in entries], [entry.get("text") for entry in entries]
    choices = [as_text(choice, "choices").strip() for choice in value]
    # A table has as many columns as its longest question needs.
    while choices and not choices[-1]:
        choices.pop()
    if not all(choices) or not 2 <= len(choices) <= len(ascii_uppercase):
        raise UnusableRowError("an empty choice, or not 2 to 26 choices")
    if isinstance(labels, list) and not any(map(is_empty, labels)):
        return [str(label).strip().upper() for label in labels], choices
    return [], choices
