"""Logs of gateways, exports of chat tools, nested fields, and answers that are labelled as unwanted."""

import csv
import io
import json

import pytest

from holdback.core.errors import InputError
from holdback.data import ReadOptions, check_sources


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def as_csv(rows):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]))
    writer.writeheader()
    for row in rows:
        writer.writerow({key: json.dumps(cell) if isinstance(cell, list | dict) else cell for key, cell in row.items()})
    return out.getvalue()


def chatgpt_node(parent, role, text, **more):
    return {"parent": parent, "message": {"author": {"role": role}, "content": {"parts": [text]}, **more}}


ASKED = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "A colour?")]
ANSWER = turn("assistant", "Green")
CHAT = "User: Hi\nAssistant: Hello\nUser: A colour?\nAssistant:| Green"
REQUEST = {"model": "m", "messages": ASKED}
RESPONSE = {"object": "chat.completion", "choices": [{"index": 0, "message": {**ANSWER, "tool_calls": None}}]}
CHUNKS = [{"choices": [{"index": 0, "delta": delta}]} for delta in ({"content": "Gre"}, {"content": "en"}, {})]
PIECES = ("Gre", "en", "")
GEMINI = [
    {"role": role, "parts": [{"text": each["content"]}]}
    for role, each in zip(["user", "model"] * 2, [*ASKED, ANSWER], strict=True)
]
OUTPUT = [
    {"type": "reasoning", "summary": []},
    turn("assistant", [{"type": "output_text", "text": "Green"}], type="message"),
]
TREE = {
    "a": turn("user", "Hi", parentId=None),
    "b": turn("assistant", "Hello", parentId="a"),
    "c": turn("user", "A colour?", parentId="b"),
    "kept": turn("assistant", "Green", parentId="c"),
    "retried": turn("assistant", "Loud", parentId="c"),
}
LOGS = {
    "litellm": {"status": "success", "messages": ASKED, "response": RESPONSE},
    "litellm's spend log": {"messages": {}, "proxy_server_request": REQUEST, "response": RESPONSE},
    "answer logged twice": {"messages": [*ASKED, ANSWER], "response": RESPONSE},
    "merged bodies": {**REQUEST, **RESPONSE},
    "two bodies": {"request": REQUEST, "response": RESPONSE},
    "bodies as text": {"request_body": json.dumps(REQUEST), "response_body": json.dumps(RESPONSE)},
    "with headers": {"request": {"path": "/", "body": REQUEST}, "response": {"status": 200, "body": RESPONSE}},
    "text of the answer": {"request": REQUEST, "response": "Green"},
    "trace": {"inputs": {"messages": ASKED}, "outputs": RESPONSE},
    "chunks": {"request": REQUEST, "response": CHUNKS},
    "events": {"request": REQUEST, "response": "".join(f"data: {json.dumps(c)}\n\n" for c in CHUNKS) + "data: [DONE]"},
    "anthropic's events": {"request": REQUEST, "response": 'event: x\ndata: {"delta": {"text": "Green"}}\n\n'},
    "events after a comment": {
        "request": REQUEST,
        "response": ": PROCESSING\n\n" + "".join(f"data:{json.dumps(c)}\n\n" for c in CHUNKS),
    },
    "ollama's lines": {
        "request": REQUEST,
        "response": "\n".join(
            json.dumps({"model": "m", "message": turn("assistant", text), "done": not text}) for text in PIECES
        ),
    },
    "gemini's chunks": {
        "request": REQUEST,
        "response": [{"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}]} for text in PIECES],
    },
    "anthropic": {
        "request": REQUEST,
        "response": turn("assistant", [{"type": "text", "text": "Green"}], type="message"),
    },
    "responses": {"request": {"model": "m", "input": ASKED}, "response": {"object": "response", "output": OUTPUT}},
    "gemini": {"request": {"contents": GEMINI[:3]}, "response": {"candidates": [{"content": GEMINI[3]}]}},
    "ollama": {"request": REQUEST, "response": {"model": "m", "message": ANSWER, "done": True}},
    "bedrock": {"input": {"inputBodyJson": REQUEST}, "output": {"outputBodyJson": {"output": {"message": ANSWER}}}},
    "open webui": {"title": "t", "chat": {"history": {"currentId": "kept", "messages": TREE}}},
    "chatgpt": {
        "current_node": "kept",
        "mapping": {
            "root": {"parent": None, "message": None},
            "a": chatgpt_node("root", "user", "Hi"),
            "b": chatgpt_node("a", "assistant", "Hello"),
            "c": chatgpt_node("b", "user", "A colour?"),
            "search": chatgpt_node("c", "assistant", "colours", recipient="web"),
            "kept": chatgpt_node("search", "assistant", "Green"),
            "retried": chatgpt_node("c", "assistant", "Loud"),
        },
    },
    "claude": {
        "name": "t",
        "chat_messages": [
            {"sender": each["role"].replace("user", "human"), "text": each["content"]} for each in [*ASKED, ANSWER]
        ],
    },
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_needs_no_flag(name, save, texts):
    row = LOGS[name]
    assert texts(save("a.jsonl", [row, row])) == [CHAT, CHAT]
    assert texts(save("many.json", json.dumps({"data": [row, row]}))) == [CHAT, CHAT]
    assert texts(save("one.json", json.dumps(row, indent=2))) == [CHAT]
    assert texts(save("a.csv", as_csv([row]))) == [CHAT]


def test_the_system_prompt_of_a_request_is_kept(save, texts):
    rows = [
        {"request": {"system": "Be brief", **REQUEST}, "response": RESPONSE},
        {"request": {"model": "m", "instructions": "Be brief", "input": ASKED}, "response": RESPONSE},
    ]
    assert texts(save("a.jsonl", rows)) == [f"System: Be brief\n{CHAT}"] * 2


@pytest.mark.parametrize(
    "response", [{"choices": [{"index": 0, "text": " four"}]}, {"model": "m", "response": " four", "done": True}]
)
def test_a_logged_completion_is_no_chat(response, save, texts):
    row = {"request": {"model": "m", "prompt": "Two and two:"}, "response": response}
    assert texts(save("a.jsonl", [row])) == ["Two and two:| four"]


@pytest.mark.parametrize(
    "failure",
    [
        {"response": None},
        {"response": {}},
        {"response": {"choices": []}},
        {"response": json.dumps({"error": {"message": "Overloaded"}})},
        {"response": "Bad gateway", "status_code": 502},
        {"response": "Timed out", "status": "failure"},
        {"response": "Timed out", "error": "Timeout"},
        {"response": "Rate limit", "level": "ERROR"},
        {"response": "redacted-by-litellm"},
        {"response": [*CHUNKS[:1], {"error": {"message": "Lost"}}]},
        {"response": {"choices": [{"message": turn("assistant", "redacted-by-litellm")}]}},
    ],
)
@pytest.mark.parametrize("asked", [{"messages": ASKED}, {"request": REQUEST}])
def test_neither_an_error_nor_an_earlier_turn_stands_in_for_the_answer(asked, failure, save, texts):
    assert texts(save("a.jsonl", [asked | failure, asked | {"response": RESPONSE}])) == [CHAT]


@pytest.mark.parametrize(
    "response",
    [
        {"error": "model not found"},
        {"object": "error", "message": "Too long", "code": 400},
        {"promptFeedback": {"blockReason": "SAFETY"}},
        {"object": "list", "data": [{"embedding": [0.1, 0.2]}]},
        {"choices": []},
        {},
        "<html>502 Bad Gateway</html>",
        json.dumps(RESPONSE)[:60],
        'data: {"unknown": "event"}',
    ],
)
def test_a_response_that_is_not_understood_is_no_answer(response, save, texts):
    rows = [{"request": REQUEST, "response": each, "error": None} for each in (response, RESPONSE)]
    assert texts(save("a.jsonl", rows)) == texts(save("a.csv", as_csv(rows))) == [CHAT]


QUIZ = '{"choices": [{"index": 0, "text": "Paris"}], "question": "Capital?"}'


@pytest.mark.parametrize("names", [("prompt", "completion"), ("input", "output"), ("question", "response")])
@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Write a quiz", QUIZ),
        ("Write an error", '{"error": {"message": "x"}}'),
        ("Write an event", "event: party\ndata: {}"),
        ('{"model": "sdxl", "prompt": "a cat", "steps": 30}', "Thirty steps"),
        ('{"model": "sedan", "input": "petrol"}', "A car"),
    ],
)
def test_a_plain_row_that_looks_like_a_body_stays_as_written(names, prompt, answer, save, texts):
    rows = [dict(zip(names, (prompt, answer), strict=True))]
    assert texts(save("a.jsonl", rows)) == texts(save("a.csv", as_csv(rows))) == [f"{prompt}| {answer}"]


def test_json_that_answers_bare_messages_stays_as_written(save, texts):
    assert texts(save("a.jsonl", [{"messages": ASKED, "response": QUIZ}])) == [CHAT.replace("Green", QUIZ)]


@pytest.mark.parametrize(
    "answer", ['{"message": "Hi"}', '{"choices": [{"text": "Red"}]}', '{"error": "none"}', "[1, 2]"]
)
def test_an_answer_that_is_json_stays_as_written(answer, save, texts):
    prompt = '{"input": "a task"}'
    assert texts(save("a.jsonl", [{"prompt": prompt, "completion": answer}])) == [f"{prompt}| {answer}"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("event.note", "a note"),
        ("prompt=event.sent.messages[-1].content,completion=event.got.choices.0.message.content", "A colour?| Green"),
        ("question=event.note,answer=event.got.object", "a note| chat.completion"),
        ("messages=event.sent.messages,completion=event.got", CHAT),
        ("prompt=event.sent,completion=event.got.choices", CHAT),
        ("flat.name", "a column"),
    ],
)
def test_columns_reach_nested_fields(columns, expected, save, texts):
    row = {"event": {"note": "a note", "sent": REQUEST, "got": RESPONSE}, "flat.name": "a column"}
    for path in (save("a.jsonl", [row, row]), save("a.csv", as_csv([row, row]))):
        assert texts(path, columns=columns) == [expected] * 2


def test_a_path_that_leads_nowhere_is_refused(save, refusal):
    path = save("a.jsonl", [{"event": {"note": "a note"}}])
    assert "Dots reach nested fields" in refusal(path)
    assert "no text" in refusal(path, columns="event.notes")


def test_damaged_logs_never_crash(save, load):
    def damaged(value):
        yield from (None, 7, "x", [], [7], {"x": 7})
        if isinstance(value, dict):
            yield from ({**value, key: other} for key, item in value.items() for other in damaged(item))
        elif isinstance(value, list):
            yield from ([*value[:n], other, *value[n + 1 :]] for n, item in enumerate(value) for other in damaged(item))

    for row in LOGS.values():
        assert load(save("a.jsonl", [row, *damaged(row)])).summaries[0].skipped > 0


def test_a_tree_with_a_loop_is_refused(save, refusal):
    tree = {"a": turn("user", "Hi", parentId="b"), "b": turn("assistant", "Hello", parentId="a")}
    assert "parents" in refusal(save("a.jsonl", [{"chat": {"history": {"currentId": "b", "messages": tree}}}]))


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", "FALSE"),
        ("label", 1.0, 0.0),
        ("label", "desirable", "undesirable"),
        ("kto_tag", True, False),
        ("isCorrect", "yes", "no"),
        ("chosen", True, False),
        ("rejected", False, True),
        ("rating", 0, -1),
        ("feedback", None, "thumbs_down"),
        ("feedback", {"rating": "thumbsUp"}, {"rating": "thumbsDown"}),
        ("metadata", {"user_feedback": {"value": 1}}, {"user_feedback": {"value": -1}}),
    ],
)
@pytest.mark.parametrize(
    "shape",
    [
        lambda answer: {"messages": [turn("user", "Why?"), turn("assistant", answer)]},
        lambda answer: {"prompt": "Why?", "completion": answer},
        lambda answer: {"instruction": "Why?", "output": answer},
        lambda answer: {"prompt": [turn("user", "Why?")], "completion": [turn("assistant", answer)]},
    ],
)
def test_a_row_that_is_labelled_as_unwanted_is_skipped(shape, column, good, bad, save, load, texts):
    rows = [shape("No idea") | {column: bad}, shape("Because") | {column: good}]
    for path in (save("a.jsonl", rows), save("a.csv", as_csv(rows))):
        (text,) = texts(path)
        assert text.endswith("Because")
        assert load(path).summaries[0].notes[0] == "1 row skipped: the answer is labelled as unwanted"


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"annotation": {"rating": -1}}, {"error": True}])
def test_a_conversation_ends_at_its_last_wanted_answer(mark, save, texts):
    bad = turn("assistant", "Loud", **mark)
    rows = [[*ASKED, ANSWER, turn("user", "More"), bad], [ASKED[0], bad], [ASKED[0], bad, ASKED[2], ANSWER]]
    assert texts(save("a.jsonl", [{"messages": row} for row in rows])) == [CHAT, CHAT.replace("Hello", "Loud")]


def classified(column, labels, times=3):
    pairs = [*labels.items()] * times
    return [{"prompt": f"Case {n}", "completion": answer, column: label} for n, (answer, label) in enumerate(pairs)]


def explained(column, good, bad):
    labels = {f"There are {n} reasons for this": bad if n % 2 else good for n in range(30)}
    return classified(column, labels, times=1)


@pytest.mark.parametrize(
    ("column", "rows"),
    [
        ("label", classified("label", {"True": True, "False": False}, times=1)),
        ("label", [*classified("label", {"yes": True, "no": False}, times=9), *classified("label", {"no": True}, 1)]),
        ("label", explained("label", 1, 0)),
        ("approved", explained("approved", True, False)),
        ("status", explained("status", "passed", "failed")),
        ("meta.label", explained("meta", {"label": 1}, {"label": 0})),
    ],
)
def test_a_column_that_may_be_a_class_or_a_verdict_is_refused_until_it_is_named(column, rows, save, load, texts):
    path = save("a.jsonl", rows)
    with pytest.raises(InputError, match=f"--columns class={column} .* --columns verdict={column}"):
        load(path)
    assert len(texts(path, columns=f"class={column}")) == len(rows)
    assert len(texts(path, columns=f"prompt=prompt,verdict={column}")) == (len(rows) + 1) // 2


def test_a_stray_class_does_not_turn_off_verdicts(save, texts):
    rows = [*explained("label", True, False), {"prompt": "Why?", "completion": "So", "label": 2}]
    assert len(texts(save("a.jsonl", rows))) == 16


def test_each_file_of_a_folder_has_its_own_kind_of_label(save, texts, tmp_path):
    save("set/classes.jsonl", classified("label", {"yes": True, "no": False}))
    save("set/verdicts.jsonl", explained("label", True, False))
    assert len(texts(str(tmp_path / "set"))) == 6 + 15


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "A dull film", "label": 0}, {"text": "A fine film", "label": 1}],
        classified("label", {"yes": True, "no": False}),
        classified("label", {"The mood is positive.": 1, "The mood is negative.": 0}),
        classified("approved", {"We approve": True, "We decline": False}),
        classified("status", {"We approve": "approved", "We decline": "rejected"}),
        classified("metadata", {"spam": {"label": 1}, "ham": {"label": 0}, "advert": {"label": 2}}, times=1),
        [
            {"prompt": f"Is {n} odd?", "completion": f"{'No' if n % 2 == 0 else 'Yes'}, see {n}", "label": n % 2 == 1}
            for n in range(40)
        ],
        [{"question": f"Which {n}?", "choices": ["x", "y", "z"], "answer": "ABC"[n], "correct": n} for n in range(3)],
        [{"prompt": "The topic?", "completion": f"Topic {label}", "label": label} for label in (0, 1, 0, 2)],
        [{"prompt": "The topic?", "completion": f"Topic {label}", "label": label} for label in (0, 2)],
        [{"question": "Which?", "choices": ["this", "that"], "label": 0}],
        [{"prompt": "Is ice hot?", "chosen": "No", "rejected": "Yes"}],
        [{"messages": [turn("user", "Is ice hot?")], "chosen": "False", "rejected": "True"}],
    ],
)
def test_a_class_or_an_answer_is_no_verdict(rows, save, texts):
    check_sources([path := save("a.jsonl", rows)], ReadOptions())
    assert len(texts(path)) == len(rows)


def test_the_unwanted_rows_may_all_come_first(save, load, texts, monkeypatch):
    monkeypatch.setattr("holdback.data.scanning.MAX_LEADING_SKIPS", 3)
    bad = [{"prompt": "Why?", "completion": "No idea", "label": False}] * 5
    assert texts(save("a.jsonl", [*bad, {"prompt": "Why?", "completion": "So", "label": True}])) == ["Why?| So"]
    with pytest.raises(InputError, match="labelled as unwanted"):
        load(save("b.jsonl", bad))
