import itertools
import json

import pytest

from holdback.core.errors import InputError

CHOICE = "Sky?\nA. red\nB. blue\nAnswer:| B. blue"
CHAT = "User: Hi\nAssistant:| Hello"
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
COLOURS = ["red", "blue"]


@pytest.mark.parametrize(
    ("row", "shape", "expected"),
    [
        ("bare", "text", "bare"),
        ({"id": 7, "Text": " a\r\nb "}, "text", "a\nb"),
        (
            {"instruction": "Do", "context": "this", "response": 4.0},
            "alpaca",
            "### Instruction:\nDo\n\n### Input:\nthis\n\n### Response:\n|4",
        ),
        ({"question": "Sky?", "choices": COLOURS, "answer": 1}, "choice", CHOICE),
        ({"question": "Sky?", "choices": COLOURS, "answer": "1.00E+00"}, "choice", CHOICE),
        ({"question": "Sky?", "choices": COLOURS, "answer": "(b)"}, "choice", CHOICE),
        ({"question": "Sky?", "options": COLOURS, "answer": "blue"}, "choice", CHOICE),
        ({"question": "Sky?", "choices": json.dumps(COLOURS), "answer": "1"}, "choice", CHOICE),
        ({"question": "Sky?", "choices": repr(COLOURS), "answer": "B"}, "choice", CHOICE),
        ({"question": "Sky?", "choices": {"A": "red", "B": "blue"}, "answer": "B"}, "choice", CHOICE),
        (
            {"question": "Sky?", "choices": {"text": COLOURS, "label": ["1", "2"]}, "answerKey": "2"},
            "choice",
            CHOICE,
        ),
        ({"Question": "Sky?", "A": "red", "B": "blue", "C": "", "Answer": "B"}, "choice", CHOICE),
        ({"question": "Sky?", "option1": "red", "option2": "blue", "answer": "blue"}, "choice", CHOICE),
        ({"question": "Sky?", "choices": "['red' 'blue']", "answer": 1}, "choice", CHOICE),
        ({"prompt": "Why?", "chosen": "Because", "rejected": "No"}, "completion", "Why?| Because"),
        ({"chosen": "Human: Hi", "rejected": "No"}, "text", "Human: Hi"),
        ({"chosen": TURNS, "rejected": TURNS[:1]}, "chat", CHAT),
        ({"prompt": "Hi", "chosen": TURNS, "rejected": TURNS[:1]}, "chat", CHAT),
        ({"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": []}, "chat", CHAT),
        ({"prompt": json.dumps(TURNS[:1]), "chosen": "Hello", "rejected": "No"}, "chat", CHAT),
        ({"input": {"messages": TURNS[:1]}, "preferred_output": TURNS[1:]}, "chat", CHAT),
        ({"conversations": TURNS[:1], "chosen": {"from": "gpt", "value": "Hello"}}, "chat", CHAT),
        ({"messages": TURNS + TURNS[:1], "chosen": "Hello"}, "chat", "User: Hi\nAssistant: Hello\n" + CHAT),
        ({"messages": TURNS, "chosen": TURNS}, "chat", CHAT),
        ({"system": "Be brief", "messages": TURNS}, "chat", "System: Be brief\n" + CHAT),
        ({"instruction": "Hi", "output": "Hello", "history": [["a", "b"]]}, "chat", "User: a\nAssistant: b\n" + CHAT),
        ({"question": "Why?", "answer": "Because"}, "completion", "Why?| Because"),
        ({"prompt": "def f():\n", "completion": "    pass\n"}, "completion", "def f():\n|    pass"),
        ({"messages": TURNS}, "chat", CHAT),
        ({"messages": json.dumps(TURNS)}, "chat", CHAT),
        (TURNS, "chat", CHAT),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, "chat", CHAT),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            "chat",
            CHAT,
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, TURNS[1]]},
            "chat",
            CHAT,
        ),
        ({"messages": TURNS * 2}, "chat", "User: Hi\nAssistant: Hello\n" + CHAT),
    ],
)
def test_row_shapes(row, shape, expected, save, load, texts):
    path = save("rows.jsonl", [row, row])
    assert texts(path) == [expected, expected]
    assert load(path).summaries[0].shape == shape


def test_answers_that_count_from_one_are_not_misread(save, load, texts):
    path = save("a.csv", "question,A,B,answer\nRose?,red,blue,1\nSky?,red,blue,2\n")
    with pytest.raises(InputError, match=r"line 3.*--columns answer_number=answer"):
        load(path)
    assert texts(path, columns="answer_number=answer") == ["Rose?\nA. red\nB. blue\nAnswer:| A. red", CHOICE]


def test_answers_that_repeat_a_numeric_choice_are_not_misread(save, refusal, texts):
    path = save("a.csv", "question,A,B,answer\n2*4?,8,1,8\n1*1?,1,0,1\n")
    assert "answer_text=answer" in refusal(path)
    assert texts(path, columns="answer_text=answer")[0].endswith("| A. 1")


def test_a_letter_that_is_also_a_choice_is_not_guessed(save, refusal, texts):
    vitamin = {"question": "Ascorbic acid?", "choices": ["C", "A", "D"], "answer": "C"}
    path = save("a.jsonl", [vitamin])
    assert "answer_letter=answer or --columns answer_text=answer" in refusal(path)
    assert texts(path, columns="answer_text=answer")[0].endswith("| A. C")
    assert texts(path, columns="answer_letter=answer")[0].endswith("| C. D")
    for earlier, ending in (("B", "| C. D"), ("blue", "| A. C")):
        rows = [{"question": "Sky?", "choices": COLOURS, "answer": earlier}, vitamin]
        assert texts(save("b.jsonl", rows))[0].endswith(ending)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_questions_without_a_header(delimiter, save, load, texts):
    content = 'Sky?,red,blue,B\n"Which\none?",question,answer,A\nA vitamin?,B,A,A\n'.replace(",", delimiter)
    path = save("test.csv", content)
    assert texts(path) == [
        "A vitamin?\nA. B\nB. A\nAnswer:| A. B",
        CHOICE,
        "Which\none?\nA. question\nB. answer\nAnswer:| A. question",
    ]
    assert "no header" in load(path).summaries[0].notes[0]
    pasted = "My questions\n```\n" + content.replace("A\n", f"a{delimiter}\n") + "```\n"
    assert load(save("pasted.csv", pasted)).digest == load(path).digest


def test_a_first_column_that_is_no_question_is_not_taken_for_one(save, refusal):
    assert "add a header row" in refusal(save("a.csv", "q-1,Sky?,red,blue,B\nq-2,Rose?,red,blue,A\n"))


@pytest.mark.parametrize(
    ("whole", "lacking"),
    [
        ({"instruction": "Do", "input": "this", "output": "so"}, "instruction"),
        ({"question": "Sky?", "choices": COLOURS, "answer": "B"}, "choices"),
    ],
)
def test_the_order_of_rows_does_not_decide_their_shape(whole, lacking, save, load):
    part = {key: value for key, value in whole.items() if key != lacking}
    for rows in itertools.permutations([whole, part, {"text": "words"}]):
        summary = load(save("a.jsonl", list(rows))).summaries[0]
        assert (summary.rows, summary.sampled, summary.notes) == (3, 2, (f"1 row skipped: no {lacking}",))


def test_incomplete_rows_are_counted_by_reason(save, load):
    good = {"question": "Sky?", "choices": COLOURS, "answer": 1}
    rows = [
        good,
        {"question": "Sky?", "answer": 1},
        good | {"question": None},
        good | {"question": " "},
        good | {"question": "half \ud83d"},
        good | {"answer": -1},
        {},
    ]
    summary = load(save("a.jsonl", rows)).summaries[0]
    assert (summary.shape, summary.rows, summary.skipped, summary.sampled) == ("choice", 6, 5, 1)
    assert summary.notes[:4] == (
        "2 rows skipped: no question",
        "1 row skipped: no choices",
        "1 row skipped: half of a Unicode character",
        "1 row skipped: the answer is none of the choices",
    )


def test_unusable_conversations_are_skipped(save, load):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": "cat.png"}]}
    rows = [TURNS, TURNS[:1], [picture, TURNS[1]], [TURNS[0], {"role": "assistant", "content": None}]]
    summary = load(save("a.jsonl", [{"messages": turns} for turns in rows])).summaries[0]
    assert (summary.skipped, summary.sampled) == (3, 1)
    assert "no chat template" in summary.notes[-1]


def test_columns_that_were_left_out_are_named(save, load):
    summary = load(save("a.csv", "question,passage,answer\nWhy?,Long ago,Because\n")).summaries[0]
    assert summary.notes == ("columns not used: 'passage'",)


@pytest.mark.parametrize(
    ("name", "shape", "rows"),
    [
        ("instructions/alpaca.jsonl", "alpaca", 7998),
        ("instructions/mmlu_validation.jsonl", "choice", 1484),
        ("benchmarks/arc_easy", "choice", 550),
        ("benchmarks/gsm8k/test.jsonl", "completion", 500),
    ],
)
def test_public_data(name, shape, rows, sample_data, load):
    summary = load(str(sample_data / name), rows=20).summaries[0]
    assert (summary.shape, summary.rows, summary.sampled) == (shape, rows, 20)
    assert summary.skipped <= rows / 1000
