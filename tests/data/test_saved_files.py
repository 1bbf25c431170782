"""The same rows, however they were saved, give the same examples; ambiguous files say so."""

import csv
import datetime
import gzip
import io
import json
import os
import pickle
import random

import pytest

from holdback.core.errors import InputError
from holdback.data import ReadOptions, check_sources
from holdback.data.formats import text as decoding
from holdback.data.reading import MAX_ROW_CHARACTERS

ROWS = [
    {"instruction": "Name a café, please", "input": "", "output": 'The "Étoile"; it’s 5 €'},
    {"instruction": "Add", "input": "2\t3", "output": "First line\n\n  second line"},
    {"instruction": "Add", "input": "2\t3", "output": "First line\n\n  second line"},
    {"instruction": "Count", "input": "", "output": "3"},
]
EXPECTED = [
    *["### Instruction:\nAdd\n\n### Input:\n2\t3\n\n### Response:\n|First line\n\n  second line"] * 2,
    "### Instruction:\nCount\n\n### Response:\n|3",
    '### Instruction:\nName a café, please\n\n### Response:\n|The "Étoile"; it’s 5 €',
]


def table(delimiter=",", header=("instruction", "input", "output")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *map(dict.values, ROWS)])
    return text.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LAYOUTS = {
    "plain.jsonl": JSONL,
    "blank-rows.jsonl": "\n" + JSONL.replace("}\n", "}\n \n{}\n"),
    "remarks.jsonl": f"```jsonl\n// exported\n{JSONL}```\n",
    "remarks.json": f"# exported\n```json\n{json.dumps(ROWS, indent=1)}\n```",
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1.25, "tags": [], "data": ROWS, "by": {"a": [1]}}, indent=1),
    "plain.csv": table(),
    "UPPER.CSV": table(header=(" Instruction", "INPUT ", " Output ")),
    "semicolons.csv": table(";"),
    "hint.csv": "sep=;\n" + table(";"),
    "title.csv": "My data, exported today\n,,\n" + table() + ",,\n\n",
    "title-like-a-header.csv": "Text\n\n" + table(),
    "fenced.csv": f"```csv\n{table()}```\n",
    "joined.csv": table().replace("Count", "\ufeffinstruction,input,output\nCount"),
    "plain.tsv": table("\t"),
}
SAVERS = {
    "utf-8": str.encode,
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.encode("cp1252", "ignore"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_way_of_saving_gives_the_clean_result(name, save, load, texts):
    clean = load(save("clean.jsonl", ROWS))
    for way, saver in SAVERS.items():
        path = save(f"{way}/{name}.gz" if way == "gzip" else f"{way}/{name}", saver(LAYOUTS[name]))
        corpus = load(path)
        assert texts(path) == EXPECTED, way
        assert corpus.digest == clean.digest, way
        assert (corpus.summaries[0].rows, corpus.summaries[0].skipped) == (4, 0), way


@pytest.mark.parametrize("name", LAYOUTS)
def test_block_boundaries_do_not_matter(name, save, texts, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 7)
    assert texts(save(name, SAVERS["bom-crlf"](LAYOUTS[name]))) == EXPECTED


def test_parquet_matches_jsonl(save, load, refusal, tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "rows.parquet"
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    assert load(str(path)).digest == load(save("rows.jsonl", ROWS)).digest
    assert "not a readable Parquet" in refusal(save("cut.parquet", path.read_bytes()[:-20]))


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return str(path)


def test_a_workbook_matches_jsonl(save, load, texts, refusal, tmp_path):
    rows = [
        ["Export"],
        [],
        ["Instruction", "input", "output"],
        *([*row.values()] for row in ROWS[:3]),
        ["Count", None, 3],
    ]
    path = workbook(tmp_path / "a.xlsx", Cover=[["About this file"]], Data=rows)
    assert load(path).digest == load(save("rows.jsonl", ROWS)).digest
    assert "the sheet 'Data' was read" in load(path).summaries[0].notes

    cells = [["prompt", "completion"], ["When?", datetime.datetime(2024, 2, 1)], ["Bad?", "#N/A"], ["a_x000D_\nb", 0.5]]
    path = workbook(tmp_path / "b.xlsx", first=rows, second=cells)
    assert "--split one of: 'first', 'second'" in refusal(path)
    assert texts(path, split="second") == ["When?| 2024-02-01", "a\nb| 0.5"]
    assert "'body'" in refusal(workbook(tmp_path / "c.xlsx", only=[["id", "body"], [1, "words"]]))
    assert "not a readable .xlsx" in refusal(save("cut.xlsx", (tmp_path / "a.xlsx").read_bytes()[:-99]))


@pytest.mark.parametrize("way", ["csv", "columns", "index", "split", "table", "records"])
def test_what_pandas_writes_by_default_reads_like_the_rows(way, save, load, tmp_path):
    pandas, numpy = pytest.importorskip("pandas"), pytest.importorskip("numpy")
    long = ["It's a cat, " * 5, 'A "cod", ' * 7, "An owl\\"]
    turns = [{"role": "user", "content": "Hi\nyou"}, {"role": "assistant", "content": "It's me"}]
    for rows in (
        [{"question": "Which?", "choices": long, "answer": 1}, {"question": "Sum?", "choices": [30, -4], "answer": 0}],
        [{"question": "Which?", "choices": {"text": long, "label": ["A", "B", "C"]}, "answerKey": "C"}] * 2,
        [{"messages": turns}] * 2,
    ):

        def as_from_parquet(value):
            if isinstance(value, dict):
                return {key: as_from_parquet(item) for key, item in value.items()}
            return numpy.array(value, dtype=object) if isinstance(value, list) else value

        frame, path = pandas.DataFrame(map(as_from_parquet, rows)), tmp_path / f"a.{way if way == 'csv' else 'json'}"
        frame.to_csv(path) if way == "csv" else frame.to_json(path, orient=way)
        assert load(str(path)).digest == load(save("rows.jsonl", rows)).digest


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "one.csv",
            'text\nHello, world\n"a ""b"""\n"Hi," she said\n',
            ['"Hi," she said', "Hello, world", 'a "b"'],
        ),
        ("raw.tsv", 'id\ttext\n1\t"Hi," she said\n2\tok\n', ['"Hi," she said', "ok"]),
        ("typed.csv", 'prompt, completion\nWhy?, "So, there"\n', ["Why?| So, there"]),
        ("strings.json", '{"text": ["one", "two"]}', ["one", "two"]),
        ("single.json", '{"text": "one", "tags": ["aa"]}', ["one"]),
        ("tagged.json", '{"tags": ["aa"], "text": "one"}\n{"tags": ["bb"], "text": "two"}', ["one", "two"]),
        ("open.tsv", 'prompt\tcompletion\n"a\tb\nc\td\n5 ft 2"\te\n', ['"a| b', '5 ft 2"| e', "c| d"]),
        ("never-closed.tsv", 'id\ttext\n1\t"aa\n2\tbb\n', ['"aa', "bb"]),
        ("code.tsv", 'id\ttext\n1\t"if a:\n\tb"\n', ["if a:\n\tb"]),
        ("swapped.csv", "prompt,completion\na,b\nCompletion,Prompt\nd,c\n", ["a| b", "c| d"]),
        ("renamed.csv", "prompt,completion\na,b\n\nid,answer,question\n1,d,c\n", ["a| b", "c| d"]),
        ("markdown.csv", '| prompt | completion |\n|:--|--:|\n| "a | b \\| c |\n', ['"a| b | c']),
        ("short-rule.csv", "prompt | completion\n:-: | -\na | b\n", ["a| b"]),
        ("mysql.csv", "+----+----+\n| id | text |\n+----+----+\n| 1 | aa |\n+----+----+\n", ["aa"]),
        ("by-column.json", '{"prompt": {"7": "a", "2": "c"}, "completion": {"7": "b", "2": "d"}}', ["a| b", "c| d"]),
        ("one-column.json", '{"text": {"0": "aa", "1": "bb"}}', ["aa", "bb"]),
        ("by-index.json", '{"0": {"text": "aa"}, "1": {"text": "bb"}}', ["aa", "bb"]),
        ("split.json", '{"columns": ["id", "text"], "index": [0], "data": [[5, "aa"]]}', ["aa"]),
        ("lists.json", '{"id": [1, 2], "prompt": ["a", "c"], "completion": ["b", "d"]}', ["a| b", "c| d"]),
        ("separator.jsonl", '{"text": "a\u2028b"}\n', ["a\u2028b"]),
    ],
)
def test_small_files(name, content, expected, save, texts):
    assert texts(save(name, content)) == expected


def test_windows_encoding_is_found_late_in_a_file(save, load, texts):
    path = save("late.csv", ("text\n" + "\n" * 140_000 + "déjà vu\n").encode("cp1252"))
    assert texts(path) == ["déjà vu"]
    assert "Windows-1252" in load(path).summaries[0].notes[0]


def test_a_close_relative_of_windows_1252_is_noted_and_can_be_named(save, load, texts):
    path = save("a.txt", "mały żółw".encode("cp1250"))
    assert "--encoding" in load(path).summaries[0].notes[0]
    assert texts(path, encoding="cp1250") == ["mały żółw"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["x = a×b÷c; µ", "Привет, мир", "😀😀 ok", "今日は 晴れ", "Ã©tÃ© coding: cp1252"])
def test_odd_text_is_not_taken_for_another_encoding_wherever_a_block_ends(text, encoding, save, texts, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 64)
    for shift in range(8):
        content = "text" + " " * shift + f"\n{text}" * 30
        assert texts(save("a.tsv", content.encode(encoding))) == [text] * 30


@pytest.mark.parametrize(
    ("name", "content", "flag", "value", "expected"),
    [
        ("a.txt", "Привет, мир".encode("cp1251"), "encoding", "cp1251", ["Привет, мир"]),
        ("a.txt", "今日は晴れです".encode("shift_jis"), "encoding", "shift_jis", ["今日は晴れです"]),
        ("a.txt", "some words".encode("utf-16-le"), "encoding", "utf-16-le", ["some words"]),
        ("a.txt", "déjà vu, ça va".encode("utf-16-be"), "encoding", "utf-16-be", ["déjà vu, ça va"]),
        ("a.dat", "some words", "format", "text", ["some words"]),
        ("a.txt", '{"text": "one"}\n{"text": "two"}\n', "format", "jsonl", ["one", "two"]),
        ("a.txt", "prompt\tcompletion\naa\tbb\n", "format", "tsv", ["aa| bb"]),
        ("a.csv", "id,body\n1,hello\n2,text\n", "columns", "Body", ["hello", "text"]),
        ("a.csv", "prompt~completion\naa~bb\n", "delimiter", "~", ["aa| bb"]),
        ("a.jsonl", [{"q": "aa", "a": "bb"}], "columns", "prompt=q,completion=a", ["aa| bb"]),
        ("a.csv", "prompt,answer,response\naa,bb,cc\n", "columns", "completion=response", ["aa| cc"]),
        ("a.json", '{"train": ["one"], "test": ["two"]}', "split", "test", ["two"]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(name, content, flag, value, expected, save, refusal, texts):
    path = save(name, content)
    assert f"--{flag}" in refusal(path)
    assert texts(path, **{flag: value}) == expected


def test_a_flag_for_one_source_does_not_spoil_another(save, texts):
    sources = [
        save("old.dat", "id,body\n1,Привет\n".encode("cp1251")),
        save("new.jsonl", '{"text": "café"}'),
        save("prose.txt", "just, words"),
    ]
    assert texts(*sources, format="csv", columns="body", encoding="cp1251") == [
        "café",
        "just, words",
        "Привет",
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "one"}\n\n{"text": "tw\n{"text": "three"}\n', "line 3 is not valid JSON"),
        ("a.json", '[\n"one",\n{"text": two}\n]', "line 3 is not valid JSON"),
        ("a.json", '[\n"one",\n"two"', "line 3 .* cut off"),
        ("a.jsonl", '["why", "so"]\n["how", "thus"]\n', "line 2 is another bare list"),
        ("a.json", '{"prompt": {"0": "a", "1": "c"}, "completion": {"1": "d", "0": "b"}}', "not have the same rows"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4 has 3 cells"),
        ("a.csv", 'id,text\n1,ok\n2,"open\n3,more\n', "line 3 has a quote"),
        ("a.txt", "café\n".encode() * 30_000 + b"caf\xe9\n", "line 30001 does not fit the encoding"),
        ("a.txt", "a line of words\n" * 9 + "end\x00\n", "line 10 holds a zero byte"),
        ("a.txt.gz", gzip.compress(b"words " * 100)[:-12], "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_broken_input_names_the_file_and_line(name, content, cause, save, load):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        load(save(name, content))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "", "empty"),
        ("a.txt", " \n\n", "empty"),
        ("a.json", "[]", "empty"),
        ("a.csv", "text\n", "empty"),
        ("a.jsonl", [{"prompt": "aa", "completion": ""}], "no usable row among the first 1 (no completion)"),
        ("a.csv", "text,text\naa,bb\n", "Rename"),
        ("a.xls", b"\xd0\xcf", "spreadsheet"),
        ("a.csv", b"PK\x03\x04", "Excel"),
        ("a.pkl", pickle.dumps(ROWS), "pickle"),
        ("a.json", pickle.dumps(ROWS), "pickle"),
        ("a.txt", "Un café près de la gare, très tôt, en été".encode()[:-1], "damaged or cut off"),
        ("a.bin", random.Random(0).randbytes(4000), "binary"),
        ("a.json", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_unusable_files_fail_the_quick_check(name, content, cause, save, refusal):
    assert cause in refusal(save(name, content)).rpartition(f"{name}: ")[2]


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '{"text": "', "x"), ("a.json", '["', "x"), ("a.csv", 'text\n"', "x" * 99 + "\n")],
)
def test_an_endless_row_is_refused(name, start, filler, save, refusal):
    assert "limit of 2,000,000" in refusal(save(name, start + filler * (2 * MAX_ROW_CHARACTERS // len(filler))))


def test_a_wrapper_may_be_longer_than_a_row(save, load):
    content = json.dumps({"data": [{"text": "x" * 1000}] * 3000})
    assert load(save("a.json", content), rows=1).summaries[0].rows == 3000


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path, refusal):
    os.mkfifo(tmp_path / "pipe.txt")
    assert "pipe, device" in refusal(str(tmp_path / "pipe.txt"))


def test_the_quick_check_stops_at_the_first_usable_row(save):
    check_sources([save("a.jsonl", '{"text": "fine"}\nbroken\n')], ReadOptions())


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("format", "xml"),
        ("columns", ""),
        ("columns", "a,b"),
        ("columns", "promt=q"),
        ("columns", "prompt=q,messages=m"),
        ("delimiter", "ab"),
        ("encoding", "base64"),
        ("encoding", "utf-9"),
        ("split", " "),
    ],
)
def test_bad_flags_are_refused_on_construction(flag, value):
    with pytest.raises(InputError, match=f"--{flag}"):
        ReadOptions(**{flag: value})
