import json
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest

from holdback.core.errors import InputError
from holdback.data.scanning import draw


def numbered(count, label="row"):
    return [{"text": f"{label} {number:05}"} for number in range(count)]


def test_every_row_is_equally_likely_at_every_place():
    draws = [draw(range(10), 3, str(seed), int) for seed in range(3000)]
    for place in range(3):
        counts = Counter(drawn[place] for drawn in draws)
        assert all(230 < counts[row] < 370 for row in range(10))


def test_the_seed_and_the_data_decide_the_digest(save, load):
    path = save("a.jsonl", numbered(50))
    assert load(path).digest == load(path).digest
    assert load(path).digest != load(path, seed=1).digest
    assert load(path).digest != load(save("b.jsonl", numbered(50, "line"))).digest


def test_fewer_rows_give_a_prefix_even_when_drawn_rows_are_rejected(save, load):
    sources = [
        save("a.jsonl", numbered(1000)),
        save("b.jsonl", numbered(5)),
        save("c.jsonl", numbered(60) + [{"text": "x"}] * 1000),
    ]
    everything = load(*sources).examples
    assert len(everything) == 1065
    for rows in (1, 2, 17, 100, 600):
        examples = load(*sources, rows=rows).examples
        assert examples == everything[: len(examples)]


def test_sources_take_turns_and_fill_up(save, load):
    corpus = load(save("a.jsonl", numbered(2)), save("b.jsonl", numbered(50)), rows=7)
    assert [example.source for example in corpus.examples] == [0, 1, 0, 1, 1, 1, 1]
    assert [summary.sampled for summary in corpus.summaries] == [2, 5]
    assert [summary.notes for summary in corpus.summaries] == [
        ("ran out after 2; the other sources filled up",),
        (),
    ]


def test_only_rows_up_to_the_token_limit_are_tokenised(save, load, characters):
    path = save("a.jsonl", numbered(1000))
    limited = load(path, token_limit=30)
    assert characters.characters == 4 * len("row 00000")
    assert limited.examples == load(path, rows=4).examples


def test_only_the_start_of_a_long_row_is_tokenised(save, load, characters):
    corpus = load(save("a.jsonl", [{"text": "word " * 100_000}]), max_tokens=10)
    assert corpus.examples[0].ids == tuple(b"word word ")
    assert characters.characters < 5000


def test_cut_rows_are_counted_and_may_lose_their_answer(save, load, texts):
    path = save("a.csv", "prompt,completion\nabc,de\nabc,defgh\nabcdef,gh\n")
    assert texts(path, max_tokens=6) == ["abcdef", "abc| de", "abc| de"]
    assert load(path, max_tokens=6).summaries[0].cut == 2


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "wrapped.json", "a.csv"])
def test_a_larger_file_takes_no_more_memory(name, save, load):
    text = ("word" * 10 + " ") * 80
    writers = {
        "a.txt": lambda count: text * count,
        "a.jsonl": lambda count: [{"text": text}] * count,
        "a.json": lambda count: json.dumps([{"text": text}] * count),
        "wrapped.json": lambda count: json.dumps({"rows": [{"text": text}] * count}),
        "a.csv": lambda count: "text\n" + f"{text}\n" * count,
    }
    peaks = []
    for count in (700, 7000) if name == "wrapped.json" else (150, 1500):
        path = save(name, writers[name](count))
        tracemalloc.start()
        load(path, rows=5)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize("shape", ["text", "chat"])
def test_a_sample_holds_only_the_start_of_long_rows(shape, save, load):
    def row(number):
        text = f"{number:03} " + "word " * 40_000
        return {"text": text} if shape == "text" else {"messages": [{"role": "assistant", "content": text}]}

    path = save("a.jsonl", [*map(row, range(100))])
    tracemalloc.start()
    corpus = load(path, rows=100, max_tokens=20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000
    assert (len(set(corpus.examples)), corpus.summaries[0].cut) == (100, 100)


def test_a_long_list_in_a_cell_takes_little_memory(save, load):
    path = save("a.csv", 'question,choices,answer\nSky?,"[1,2]",0\nAll?,"[None' + ",1" * 50_000 + ']",0\n')
    tracemalloc.start()
    summary = load(path).summaries[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (summary.skipped, peak < 10_000_000) == (1, True)


@pytest.mark.parametrize("setting", [{"rows": 0}, {"max_tokens": 1}, {"token_limit": 0}])
def test_impossible_sizes_are_refused(setting, load):
    with pytest.raises(InputError, match="at least"):
        load(**setting)


def test_importing_is_light():
    heavy = "{'torch', 'transformers', 'datasets', 'pyarrow'}"
    code = f"import sys, holdback.data; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
