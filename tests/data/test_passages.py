import pytest

from holdback.data.formats import text as decoding


def test_short_lines_are_joined_and_tidied(save, texts):
    assert texts(save("a.txt", "\n one  \n\n \t\n  two\t\r\nthree \n\n")) == ["one\n  two\nthree"]


@pytest.mark.parametrize(
    ("unit", "separator"),
    [("Line {:05} has a few words", "\n"), ("word{:05}", " "), ("第{:05}句没有空格。", "")],
)
def test_passages_end_at_natural_breaks_and_lose_nothing(unit, separator, save, texts):
    text = separator.join(unit.format(number) for number in range(10_000))
    passages = texts(save("a.txt", text))
    assert separator.join(passages) == text
    assert all(570 < len(passage) < 630 for passage in passages[:-1])


def test_a_script_without_breaks_keeps_marks_with_their_letters(save, texts):
    text = "ก" + "ที่นี่" * 1000
    passages = texts(save("a.txt", text))
    assert sum(map(len, passages)) == len(text)
    assert {passage[0] for passage in passages} <= set("กทน")


def test_passages_do_not_depend_on_blank_lines_or_blocks(save, load, monkeypatch):
    lines = [" " * (number % 3) + "some words " * (number % 90) + "end" for number in range(100)]
    clean = load(save("a.txt", "\n".join(lines)))
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 50)
    assert load(save("b.txt", "  \r\n\r\n \r\n".join(lines).encode("utf-16"))).digest == clean.digest
