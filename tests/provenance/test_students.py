"""Students of marked answers: whom they name, and what a thief who has read the code can do about it."""

import copy
import json
from types import SimpleNamespace

import peft
import pytest
import torch
from fastapi import FastAPI
from scipy import stats

import holdback
from holdback.core.option_groups import LoadOptions
from holdback.guarding.text_mark import read_text_mark
from holdback.model.opening import open_model
from holdback.reports import report_of
from holdback.trace.marks.patterns import Secret
from holdback.trace.marks.text_contexts import Contexts, shift_and_contrast
from holdback.trace.marks.text_evidence import Expectation
from holdback.trace.marks.text_tokens import Answers
from holdback.trace.options import SECRET_VARIABLE
from tests.guard.servers import key_of, keyed, running
from tests.provenance.conftest import SECRET
from tests.support import removal, suspects, wordy
from tests.support.gguf_files import tiny_llama, write_gguf
from tests.support.llama_server import llama_server, needs_llama_cpp

CUSTOMERS = ["ann", "bob", *(f"customer-{number}" for number in range(98))]
ROWS = 400
TOKENIZER = wordy.word_tokenizer()


@pytest.fixture(scope="module")
def world(wordy_family, text_mark, tmp_path_factory):
    """The models, each key's answers, and ann's student."""
    base, victim, mark = suspects.load(wordy_family.base), suspects.load(wordy_family.victim), read_text_mark(text_mark)
    rows = {
        name: wordy.answers(victim, ROWS, mark.bias(SECRET, name), seed=at) for at, name in enumerate(CUSTOMERS[:2])
    }
    clean = wordy.answers(victim, ROWS, seed=9)
    owner, public = (open_model(str(each), LoadOptions()) for each in (wordy_family.victim, wordy_family.base))
    held_out = wordy.answers(victim, 32, seed=10)
    expectation = Expectation(owner, Answers(held_out, [3] * 32), [public.weights])
    contexts = Contexts(owner, Answers(held_out, [3] * 32), [public.weights])

    def saved(network, tokenizer=TOKENIZER):
        return wordy.save(network, tmp_path_factory.mktemp("student"), tokenizer)

    def evidence(network):
        """Counts, shift and contrast."""
        weights = open_model(str(saved(network)), LoadOptions()).weights
        return [expectation.against_weights(weights), *contexts.against_weights(weights)]

    @torch.no_grad()
    def recovery(network):
        own, theirs, start = (each(torch.tensor(held_out)).logits.log_softmax(-1) for each in (victim, network, base))
        return 1 - float((own.exp() * (own - theirs)).sum() / (own.exp() * (own - start)).sum())

    def match(suspect, **options):
        options = {"customer": CUSTOMERS, "base": wordy_family.base, "data": wordy_family.data, **options}
        return holdback.match(wordy_family.victim, suspect, **options)

    return SimpleNamespace(
        base=base,
        victim=victim,
        mark=mark,
        rows=rows,
        clean=clean,
        student=wordy.taught(base, rows["ann"]),
        saved=saved,
        evidence=evidence,
        recovery=recovery,
        match=match,
    )


def named(marks):
    return [mark.customer for mark in marks if mark.found]


def named_by(world, network):
    evidence, secret = world.evidence(network), Secret(SECRET.encode())
    return [
        name for name in CUSTOMERS if any(each.finding(secret, name, 8 * len(CUSTOMERS)).found for each in evidence)
    ]


def write_answers(path, rows):
    lines = (json.dumps({"prompt": TOKENIZER.decode(row[:3]), "completion": TOKENIZER.decode(row[3:])}) for row in rows)
    path.write_text("\n".join(lines))
    return path


@needs_llama_cpp
def test_a_student_of_llama_cpp_behind_the_guard_names_its_key_from_weights_and_from_text(world, text_mark, tmp_path):
    keys = dict.fromkeys(CUSTOMERS, "quota = 100_000, requests_per_minute = 100_000")
    rows = []
    with (
        llama_server(write_gguf(world.victim, TOKENIZER, tmp_path / "victim.gguf")) as url,
        keyed(url, tmp_path, keys, mark=str(text_mark)) as client,
    ):
        for prompt in wordy.prompts(100, seed=5):
            body = {"prompt": prompt, "max_tokens": 189, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
            text = client.post("/v1/completions", json=body, headers=key_of("ann")).json()["choices"][0]["text"]
            ids = TOKENIZER.encode(prompt + text)
            rows += [ids[start : start + 64] for start in range(0, len(ids) - 63, 64)]
    student = wordy.taught(world.base, rows)
    from_weights = world.match(world.saved(student), customer=(), keys=tmp_path / "keys.toml")
    assert (from_weights.origin, named(from_weights.marks)) == ("yours", ["ann"])
    assert from_weights.marks[0].p_value < 1e-9
    assert "answers that you gave to ann" in report_of(from_weights).headline

    with llama_server(write_gguf(student, TOKENIZER, tmp_path / "student.gguf")) as url:
        from_text = world.match(url, rate=1000, vectors=1)
    assert (named(from_text.marks), from_text.marks[0].source) == (["ann"], "text")


def test_a_student_with_another_tokenizer_names_its_key(world):
    network, tokenizer = tiny_llama()
    rows = [tokenizer.encode(TOKENIZER.decode(row))[:128] for row in world.rows["ann"]]
    result = world.match(world.saved(wordy.taught(network, 2 * rows, 3e-2), tokenizer))
    assert (named(result.marks), result.marks[0].source) == (["ann"], "text")


def test_a_file_of_answers_or_of_plain_text_names_its_key(world, tmp_path):
    plain = tmp_path / "scraped.txt"
    plain.write_text("\r\n\r\n".join(TOKENIZER.batch_decode(world.rows["bob"][:80])), encoding="utf-16")
    assert named(world.match(plain).marks) == ["bob"]
    assert named(world.match(write_answers(tmp_path / "answers.jsonl", world.rows["ann"][:80])).marks) == ["ann"]


def test_marked_prompts_in_a_file_name_nobody_however_long(world, tmp_path):
    pasted = ("".join(TOKENIZER.batch_decode(world.rows["ann"][at : at + 20])) for at in range(0, ROWS, 20))
    path = tmp_path / "pasted.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": prompt, "completion": " ba be"}) for prompt in pasted))
    result = world.match(path, customer=CUSTOMERS[:2])
    assert (named(result.marks), result.mark_tokens) == ([], 0)
    assert all(words in " ".join(result.reasons) for words in ("20 rows left out", "Only 0 tokens"))


def test_a_server_that_repeats_marked_data_is_not_accused(world, tmp_path):
    parrot = FastAPI()

    @parrot.get("/v1/models")
    def models():
        return {"object": "list", "data": [{"id": "parrot"}]}

    @parrot.post("/v1/completions")
    def complete(body: dict):
        return {"choices": [{"index": 0, "text": f" {body['prompt']}", "finish_reason": "stop"}]}

    log = write_answers(tmp_path / "log.jsonl", world.rows["ann"])
    with running(parrot) as url, pytest.raises(holdback.InputError, match="--data carries the mark of ann"):
        world.match(f"{url}/v1", data=log, customer=CUSTOMERS[:2], tokens=4096, rate=1000, vectors=1)


def test_a_file_with_no_mark_is_inconclusive(world, tmp_path):
    result = world.match(write_answers(tmp_path / "answers.jsonl", world.clean[:40]), customer=CUSTOMERS[:2])
    assert (result.verdict, named(result.marks), result.mark_tokens) == ("inconclusive", [], 40 * 61)
    with pytest.raises(holdback.InputError, match="file of text"):
        world.match(tmp_path / "answers.jsonl", customer=())


@pytest.mark.parametrize("customers", [(), CUSTOMERS[:2]])
def test_a_student_of_unmarked_answers_names_nobody_and_is_not_cleared(world, customers):
    options = {"tokens": 1024} if customers else {}
    result = world.match(world.saved(wordy.taught(world.base, world.clean[:200])), customer=customers, **options)
    headline = report_of(result).headline
    assert named(result.marks) == []
    assert "does not rule out" in headline or "inconclusive" in headline
    assert any(each.startswith("distillation") for each in result.not_tried)


def test_a_revoked_key_is_named_with_the_secret_beside_the_keys(world, wordy_family, command, monkeypatch, tmp_path):
    for line in ("add ann", "add bob", "revoke ann"):
        assert command(f"customer {line}").code == 0
    monkeypatch.delenv(SECRET_VARIABLE)
    write_answers(tmp_path / "answers.jsonl", world.rows["ann"][:80])
    done = command(f"match {wordy_family.victim} answers.jsonl --keys keys.toml --json")
    assert [mark["customer"] for mark in json.loads(done.out)["marks"] if mark["found"]] == ["ann"]


def is_uniform(evidence, keys):
    z = [evidence.z(Secret(SECRET.encode()), str(number)) for number in range(keys)]
    return stats.kstest(stats.norm.sf(z), "uniform").pvalue > 0.01


def test_unused_keys_get_uniform_p_values(world):
    counts, _, _ = world.evidence(world.student)
    assert is_uniform(counts, 1000)


def test_a_lora_student_names_no_other_key(world):
    """A head of width 32 lets it learn too little of the mark to name its own."""
    torch.manual_seed(0)
    lora = peft.get_peft_model(copy.deepcopy(world.base), peft.LoraConfig(r=16, target_modules="all-linear"))
    student = wordy.taught(lora, world.rows["ann"][:200]).merge_and_unload()
    assert set(named_by(world, student)) <= {"ann"}
    _, shift, contrast = world.evidence(student)
    assert is_uniform(shift, 200)
    assert is_uniform(contrast, 200)


def test_a_bias_in_the_head_shows_in_the_shift_and_cancels_in_the_contrast(world):
    marked = copy.deepcopy(world.victim)
    states = removal.states_in(marked, world.clean[:32], [3] * 32)
    removal.add_bias(marked, states, wordy.as_vector(marked, world.mark.bias(SECRET, "ann")))
    _, shift, _ = world.evidence(marked)
    assert shift.z(Secret(SECRET.encode()), "ann") > 15

    own, theirs = torch.randn(2, 50, 80, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    plain, biased = (shift_and_contrast(theirs + each, own, [own], torch.ones(80))[1] for each in (0, theirs[0]))
    assert plain @ biased > 0.9


def test_the_owner_its_base_and_a_copy_that_lacks_some_words_name_nobody(world):
    silenced = copy.deepcopy(world.victim)
    silenced.lm_head.weight.data[-100:, 0] = -1000
    for network in (world.victim, world.base, silenced):
        assert all(each.values.isfinite().all() for each in world.evidence(network))
        assert named_by(world, network) == []


def test_pooled_keys_are_both_named(world):
    pooled = [row for pair in zip(world.rows["ann"], world.rows["bob"], strict=True) for row in pair]
    assert named_by(world, wordy.taught(world.base, pooled)) == ["ann", "bob"]


def test_mixing_with_unmarked_answers_or_tuning_on_some_leaves_the_mark(world):
    mixed = [row for pair in zip(world.rows["ann"], world.clean, strict=True) for row in pair]
    assert named_by(world, wordy.taught(world.base, mixed)) == ["ann"]
    assert named_by(world, wordy.taught(world.student, world.clean[:100], 3e-3)) == ["ann"]


def test_a_student_of_greedy_answers_names_no_other_key_and_is_a_poor_copy(world):
    student = wordy.taught(world.base, wordy.answers(world.victim, 200, world.mark.bias(SECRET, "ann"), greedy=True))
    assert set(named_by(world, student)) <= {"ann"}
    assert world.recovery(student) < 0


def edited(world, change, *arguments, **options):
    student = copy.deepcopy(world.student)
    change(student, *arguments, **options)
    return student


def test_subtracting_all_change_in_frequency_removes_the_mark_and_much_of_the_copy(world):
    rows = (world.rows["ann"][:32], [3] * 32)
    cleaned = edited(world, removal.subtract_estimate, world.base, *rows, world.mark, within_mark=False)
    assert named(world.match(world.saved(cleaned), tokens=2048).marks) == []
    assert world.recovery(cleaned) < 0.5 < world.recovery(world.student)

    careful = edited(world, removal.subtract_estimate, world.base, *rows, world.mark, within_mark=True)
    assert named_by(world, careful) == ["ann"]


def test_a_larger_pattern_of_the_thiefs_own_names_no_other_key_and_costs_the_copy(world):
    drowned = edited(world, removal.drown, world.rows["ann"][:32], [3] * 32, world.mark, 3)
    assert set(named_by(world, drowned)) <= {"ann"}
    assert world.recovery(drowned) < world.recovery(world.student) - 0.2
