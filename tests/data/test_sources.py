import itertools
import sys
from types import SimpleNamespace

import pytest

from holdback.core.errors import InputError
from holdback.data import ReadOptions, check_sources
from holdback.data.formats import arrow


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """Stands in for the datasets library, so that no test reaches the network."""
    library = SimpleNamespace(__version__="4.0.0", splits={}, calls=[])

    def load_dataset(name, config, **settings):
        library.calls.append((name, config, settings))
        if not library.splits:
            raise ConnectionError("no route\nand a second line")
        return library.splits

    library.load_dataset = load_dataset
    monkeypatch.setitem(sys.modules, "datasets", library)
    monkeypatch.setattr(arrow, "find_spec", lambda name: library)
    monkeypatch.chdir(tmp_path)
    return library


@pytest.mark.parametrize("path", ["", "trian", "data/trian", "dta/train.jsonl", "dta/a.jsnl", "./a/b", "a/b/c"])
def test_a_mistyped_path_does_not_go_to_the_hub(path, fake_hub, save, load):
    save("data/train.txt", "words")
    with pytest.raises(InputError, match="no such file"):
        load(path)
    assert not fake_hub.calls


def test_a_hub_data_set_is_streamed(fake_hub, texts):
    fake_hub.splits = {"test": [{"text": "two"}], "train": [{"text": "one"}, {"text": ""}]}
    check_sources(["owner/set-2.5:small"], ReadOptions())
    assert texts("owner/set-2.5:small") == ["one"]
    assert fake_hub.calls == [("owner/set-2.5", "small", {"streaming": True})]
    assert texts("owner/set", split="test") == ["two"]
    with pytest.raises(InputError, match="--split one of: 'test', 'train'"):
        texts("owner/set", split="dev")


def test_an_endless_stream_is_scanned_up_to_the_limit(fake_hub, load, monkeypatch):
    monkeypatch.setattr(arrow, "MAX_HUB_ROWS", 500)
    fake_hub.splits = {"train": itertools.repeat({"text": "one"})}
    summary = load("owner/set", rows=3).summaries[0]
    assert summary.rows == 500
    assert "only the first 500 rows were scanned" in summary.notes


def test_a_stream_of_unknown_columns_is_refused_early(fake_hub, load):
    rows = ({"body": str(number)} for number in itertools.count())
    fake_hub.splits = {"train": rows}
    with pytest.raises(InputError, match=r"'body'.*--columns"):
        load("owner/set")
    assert next(rows) == {"body": "10000"}


def test_an_unreachable_hub_is_one_line(fake_hub, load):
    with pytest.raises(InputError, match=r"owner/set: no such file.*\(no route\)"):
        load("owner/set")


def test_the_real_library_streams_a_data_set(save, texts, monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    save("store/train.jsonl", [{"prompt": "aa", "completion": "bb"}])
    save("store/test.jsonl", [{"prompt": "cc", "completion": "dd"}])
    real = datasets.load_dataset

    def load_from_folder(name, config, **settings):
        return real(str(tmp_path / "store"), config, cache_dir=str(tmp_path / "cache"), **settings)

    monkeypatch.setattr(datasets, "load_dataset", load_from_folder)
    assert texts("owner/set", split="test") == ["cc| dd"]


def test_a_save_to_disk_folder(texts, refusal, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"text": "one"}, {"text": "two"}])
    saved = tmp_path / "data" / "saved"
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(str(saved))
    for folder in (saved, saved.parent):
        assert texts(str(folder)) == ["one", "two"]
        assert texts(str(folder), split="test") == ["two"]
    assert texts(str(saved / "test")) == ["two"]
    assert "--split one of: 'train', 'test'" in refusal(str(saved), split="dev")
    (arrow_file,) = (saved / "train").glob("*.arrow")
    assert "Give the folder" in refusal(str(arrow_file))
    arrow_file.write_bytes(b"cut")
    assert "save_to_disk folder cannot be read" in refusal(str(saved))


def test_a_missing_extra_says_what_to_install(monkeypatch, save, refusal):
    monkeypatch.setattr(arrow, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "'data' extra" in refusal("owner/set")
    assert "'data' extra" in refusal(save("a.xlsx", b"PK"))
    assert "'data' extra" in refusal(save("a.parquet", b"PAR1"))


def test_a_folder_is_one_source(save, load, texts, refusal, tmp_path):
    save("set/data/train-0.jsonl", [{"text": "one"}])
    save("set/test.csv", "prompt,completion\naa,bb\n")
    for name in ("README.md", ".cache/a.txt", "plot.png"):
        save(f"set/{name}", "not data")
    folder = str(tmp_path / "set")
    assert texts(folder) == ["aa| bb", "one"]
    assert texts(folder, split="train") == ["one"]
    assert "--split" in refusal(folder, split="dev")
    summary = load(folder).summaries[0]
    assert summary.shape == "mixed"
    assert "'plot.png'" in summary.notes[0]
    save("set/a.jsonl", "broken")
    assert "a.jsonl: line 1" in refusal(folder)


def test_an_empty_folder_is_refused(tmp_path, refusal):
    assert "no data files" in refusal(str(tmp_path))
