"""Making a text mark: its specification, its tokens and its cost."""

import hashlib
import json

import pytest
import torch
from scipy.special import ndtri
from transformers import AutoTokenizer

import holdback
from holdback import InputError
from holdback.guarding.text_mark import FILE_NAME, pattern_key, pattern_values, read_text_mark
from holdback.trace.marks.text_tokens import markable_tokens
from tests.provenance.conftest import SECRET
from tests.support import suspects, wordy
from tests.support.stored import STORED

VECTORS = json.loads((STORED / "text-mark-version-1.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("key", VECTORS["keys"], ids=lambda key: key["secret"])
def test_the_stored_vectors_follow_from_the_specification_and_from_the_code(key, tmp_path):
    def frame(*parts):
        return b"".join(len(part).to_bytes(8, "little") + part for part in parts)

    drawn_from = hashlib.shake_256(frame(b"holdback mark 1", key["secret"].encode(), key["name"].encode())).digest(32)
    texts = [token["text"] for token in VECTORS["mark"]["tokens"]]
    streams = [hashlib.shake_256(frame(drawn_from, f"text {text}".encode()) + bytes(8)) for text in texts]
    steps = [int.from_bytes(stream.digest(2), "little") for stream in streams]
    assert [round(4096 * ndtri((step + 0.5) / 65536)) / 4096 for step in steps] == key["values"]

    assert pattern_values(pattern_key(key["secret"].encode(), key["name"]), texts) == key["values"]
    (tmp_path / FILE_NAME).write_text(json.dumps(VECTORS["mark"]))
    assert list(read_text_mark(tmp_path).bias(key["secret"], key["name"]).values()) == key["bias"]


def test_real_keys_stay_within_the_budget_and_the_cap_on_other_answers(wordy_family, text_mark):
    mark, network = read_text_mark(text_mark), suspects.load(wordy_family.victim)
    rows = torch.tensor(wordy.answers(network, 40))
    with torch.no_grad():
        plain = network(rows).logits[:, 2:-1].log_softmax(-1)
    divergences = []
    for name in ("ann", "bob", "cleo", "dev"):
        bias = wordy.as_vector(network, mark.bias(SECRET, name))
        assert 0 < bias.abs().max() <= mark.cap
        divergences.append(float((plain.exp() * (plain - (plain + bias).log_softmax(-1))).sum(-1).mean()))
    assert max(divergences) <= 0.02
    assert holdback.load_result(text_mark).divergence == pytest.approx(sum(divergences) / 4, rel=0.2)
    assert all(SECRET not in path.read_text() for path in text_mark.iterdir() if path.is_file())


@pytest.mark.hub_model("distilbert/distilgpt2")
def test_what_must_be_exact_is_never_marked():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.add_special_tokens({"additional_special_tokens": ["thinking"]})
    tokenizer.chat_template = '<invoke>{"recipient": {{ call }}}</invoke>'
    markable = markable_tokens(tokenizer)
    exact = [
        '<tool_call>{"name": "", "arguments": {"": [true, false, null, -12.5]}}</tool_call>\n',
        '<invoke>{"recipient": ""}</invoke>',
        "thinking<|endoftext|>",
        " 1984 ½ 3 A B (C) Yes no",
    ]
    assert [markable[token] for text in exact for token in tokenizer.encode(text) if token in markable] == []
    assert {" the", " café", "ing"} <= set(markable.values())


@pytest.mark.parametrize(
    ("flags", "words"),
    [("", "needs --data"), ("--data a.jsonl --kl 0.05", "at most 0.02"), ("--data a.jsonl --customer ann", "all")],
)
def test_bad_flags_are_refused_before_any_work(command, flags, words):
    done = command(f"mark no/model --text --out mark {flags}")
    assert (done.code, words in done.err) == (2, True)


def test_a_model_that_writes_single_letters_is_refused(trained, tmp_path):
    with pytest.raises(InputError, match="too few to name a key"):
        holdback.mark(trained.victim, text=True, data=trained.data, out=tmp_path)
    assert not (tmp_path / FILE_NAME).exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "Upgrade"),
        ({"cap": 100}, "cap must be"),
        ({"tokens": []}, "from 1 to"),
        ({"vocabulary_size": 11}, "outside the vocabulary"),
        ({"tokens": [{"id": 1, "text": " a", "scale": 0}]}, "scale above 0"),
    ],
)
def test_an_edited_mark_is_refused(tmp_path, change, words):
    (tmp_path / FILE_NAME).write_text(json.dumps(VECTORS["mark"] | change))
    with pytest.raises(InputError, match=words):
        read_text_mark(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_mark_that_a_windows_shell_saved(text_mark, tmp_path, encoding):
    (tmp_path / FILE_NAME).write_text((text_mark / FILE_NAME).read_text(), encoding=encoding, newline="\r\n")
    assert read_text_mark(tmp_path) == read_text_mark(text_mark)
