import hashlib
import json
import struct
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import torch
from scipy import stats

import holdback
from holdback.core.option_groups import LoadOptions
from holdback.model.opening import open_model
from holdback.model.stitching import StitchedModel
from holdback.reports import load_result
from holdback.trace.marks import patterns
from holdback.trace.marks.evidence import BehaviourTests, MarkTest, Runner, Term, z_scores
from holdback.trace.marks.patterns import BoundaryMark, Pattern, Secret, token_features
from holdback.trace.marks.weights import MarkedTensors
from holdback.trace.options import SECRET_VARIABLE
from tests.support import suspects, taught, tiny
from tests.support.gguf_files import quantise, write_gguf
from tests.support.llama_server import needs_llama_cpp

VECTORS = json.loads((Path(__file__).parents[1] / "stored" / "mark-version-1.json").read_text())
CUSTOMERS = ["ann", "bob", "cy"]


def named(result):
    assert all(mark.p_value < 1e-9 if mark.found else mark.p_value > 1e-3 for mark in result.marks), result.marks
    return [mark.customer for mark in result.marks if mark.found]


def by_the_specification(secret, customer, label, row, width):
    """docs/trace.md, with the standard library alone."""

    def framed(*parts):
        return b"".join(struct.pack("<Q", len(part)) + part for part in parts)

    key = hashlib.shake_256(framed(b"holdback mark 1", secret.encode(), customer.encode())).digest(32)
    stream = hashlib.shake_256(framed(key, label.encode()) + struct.pack("<Q", row)).digest(2 * width)
    return [round(4096 * NormalDist().inv_cdf((k + 0.5) / 65536)) for k in struct.unpack(f"<{width}H", stream)]


@pytest.mark.parametrize("vector", VECTORS["rows"])
def test_patterns_are_those_of_the_stored_vectors_and_of_the_specification(vector):
    secret, customer, label, row, wanted = vector.values()
    drawn = Pattern(Secret(secret.encode()), customer).rows(label, [5, row], len(wanted))[1]
    assert (4096 * drawn).tolist() == wanted == by_the_specification(secret, customer, label, row, len(wanted))


def test_the_quantiles_are_the_stored_ones():
    steps = (4096 * patterns.quantiles()).astype("<i2")
    assert hashlib.sha256(steps.tobytes()).hexdigest() == VECTORS["quantiles_sha256"]


def test_both_marks_are_the_stored_ones(tiny_folder):
    secret, stored = Secret(VECTORS["rows"][0]["secret"].encode()), VECTORS["boundary"]
    features = token_features(secret, torch.tensor(stored["embedding"]))
    added = BoundaryMark(Pattern(secret, "alice"), features, 1.0)(torch.zeros(3, 4), torch.tensor(stored["ids"]))
    assert np.allclose(added, stored["added"], atol=1e-5)
    weights, name = open_model(str(tiny_folder()), LoadOptions()).weights, "model.layers.2.mlp.up_proj.weight"
    change = MarkedTensors(weights, Pattern(secret, "alice"), 1.0)[name] - weights.files[name]
    wanted = by_the_specification(secret.value.decode(), "alice", "weights 2.mlp.up_proj.weight", 7, 32)
    assert np.allclose(change[7] / weights.files[name].square().mean().sqrt(), np.array(wanted) / 4096, atol=1e-4)


def test_a_name_is_the_same_however_its_accents_are_stored():
    first, second = (Pattern(patterns.PUBLIC, name).rows("a", [0], 8) for name in ("Zo\u00eb", "Zoe\u0308"))
    assert torch.equal(first, second)


@pytest.mark.parametrize("values", [torch.eye(1, 64), torch.linspace(-1, 3, 64)[None] ** 3])
def test_unused_keys_get_uniform_p_values_whatever_the_evidence(values):
    test = MarkTest("weights", None, (Term("weights 0.a", (3,), values),))
    z = [z_scores([test], Pattern(Secret(b"a secret"), str(number)))[0] for number in range(10_000)]
    assert stats.kstest(stats.norm.sf(z), "uniform").pvalue > 0.01


@pytest.mark.parametrize(("value", "words"), [("", "is not set"), ("hunter2", "too short"), ("é" * 20, "ASCII")])
def test_a_bad_secret_is_refused_before_any_work(command, monkeypatch, value, words):
    monkeypatch.setenv(SECRET_VARIABLE, value)
    for line in ("mark no/model --customer ann", "match no/model no/suspect --customer ann"):
        done = command(line)
        assert (done.code, words in done.err, "customer add" in done.err) == (2, True, True)
        assert not value or value not in done.err


@pytest.mark.parametrize("name", [None, "", " ann", "a\nb"])
def test_a_name_that_could_be_mistyped_is_refused(name, tmp_path):
    with pytest.raises(holdback.InputError, match="--customer is"):
        holdback.mark("no/model", customer=name, out=tmp_path)


def test_the_mark_spends_its_budget_and_no_more(trained, copies):
    ids = tiny.byte_tokenizer()(taught.sentences(40, 9, ["takes", "finds"]), padding=True, return_tensors="pt")
    with torch.no_grad():
        own, theirs = (suspects.load(each)(**ids).logits.log_softmax(-1) for each in (trained.victim, copies.ann))
    divergence = float((own.exp() * (own - theirs)).sum(-1)[:, :-1][ids.attention_mask[:, 1:] == 1].mean())
    assert 0.002 < divergence < 0.005
    assert copies.result.divergence == pytest.approx(divergence, rel=0.3)


def test_nothing_handed_over_names_the_customer_and_nothing_holds_the_secret(trained, tmp_path, secret):
    holdback.mark(trained.victim, customer="Acme-Robotics", out=tmp_path)
    handed = b" ".join(path.name.encode() + path.read_bytes() for path in (tmp_path / "model").iterdir()).lower()
    assert not any(word in handed for word in (b"acme", b"mark", b"holdback", str(trained.victim).encode()))
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert secret not in repr(Secret.from_environment())
    assert load_result(tmp_path).customer == "Acme-Robotics"
    with pytest.raises(holdback.InputError, match="never overwritten"):
        holdback.mark(trained.victim, customer="bob", out=tmp_path)


def test_a_marked_copy_gets_no_second_mark_and_the_model_no_result(trained, copies, tmp_path):
    with pytest.raises(holdback.InputError, match="has the mark of ann already"):
        holdback.mark(copies.ann, customer="bob", out=tmp_path)
    with pytest.raises(holdback.InputError, match="model's own folder"):
        holdback.mark(trained.victim, customer="bob", out=trained.victim)


def test_a_mark_that_rounding_would_erase_is_refused(trained, changed, tmp_path):
    coarse = changed(trained.victim, suspects.to_bfloat16)
    with pytest.raises(holdback.InputError, match="does not survive saving in bfloat16"):
        holdback.mark(coarse, customer="ann", kl=1e-8, out=tmp_path)
    assert not (tmp_path / "model").exists()
    holdback.mark(coarse, customer="ann", out=tmp_path)
    assert open_model(str(tmp_path / "model"), LoadOptions()).config_json["dtype"] == "bfloat16"
    assert named(holdback.match(coarse, tmp_path / "model", customer=CUSTOMERS)) == ["ann"]


def drop_a_layer(network):
    del network.model.layers[1]
    network.config.num_hidden_layers -= 1


def add_tokens(network):
    network.resize_token_embeddings(300, mean_resizing=False)


@pytest.mark.parametrize(
    "change",
    [
        suspects.prune,
        lambda network: suspects.add_noise(network, 0.1),
        lambda network: taught.teach(network, taught.sentences(160, 5), 2e-3),
        drop_a_layer,
        add_tokens,
    ],
)
def test_the_customer_is_named_after_a_change(trained, copies, changed, change):
    result = holdback.match(trained.victim, changed(copies.ann, change), customer=CUSTOMERS)
    assert (named(result), result.origin, result.marks[0].source) == (["ann"], "yours", "weights")


def test_the_customer_is_named_after_a_permutation_and_a_rotation(trained, copies, tmp_path):
    result = holdback.match(trained.victim, suspects.disguised(copies.bob, tmp_path / "copy"), customer=CUSTOMERS)
    assert (named(result), result.marks[1].source) == (["bob"], "weights")
    assert "a rotated residual stream" in result.lineage.undone


def test_two_customers_who_average_are_both_named_from_the_keys_file(trained, copies, changed, command, tmp_path):
    (keys := tmp_path / "keys.toml").write_text("".join(f'[{n}]\nkey = "{n * 9}"\nquota = 1\n' for n in CUSTOMERS))
    done = command(f"match {trained.victim} {changed(copies.ann, suspects.average_with(copies.bob))} --keys {keys}")
    assert (done.code, "the mark of ann and of bob" in done.out, "not proof" in done.out) == (0, True, True)


@needs_llama_cpp
def test_the_customer_is_named_from_a_quantised_gguf_file(trained, copies, tmp_path):
    file = quantise(write_gguf(suspects.load(copies.ann), tiny.byte_tokenizer(), tmp_path / "a.gguf"), "Q4_K_M")
    assert named(holdback.match(trained.victim, file, customer=CUSTOMERS)) == ["ann"]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mixtral", "mamba"])
def test_other_families_are_marked_and_found_in_weights_and_outputs(tiny_folder, tmp_path, family):
    holdback.mark(tiny_folder(family), customer="bob", out=tmp_path)
    assert named(holdback.match(tiny_folder(family), tmp_path / "model", customer=CUSTOMERS)) == ["bob"]
    assert named(holdback.match(tiny_folder(family), tiny_folder(), customer=CUSTOMERS, tokens=256)) == []


def test_an_adapter_is_marked_whole(trained, tmp_path):
    tiny.save_lora(trained.base, tmp_path / "adapter")
    holdback.mark(tmp_path / "adapter", customer="ann", out=tmp_path / "out")
    assert str(trained.base) not in (tmp_path / "out" / "model" / "README.md").read_text()
    assert named(holdback.match(tmp_path / "adapter", tmp_path / "out" / "model", customer=CUSTOMERS)) == ["ann"]


def test_nobody_is_named_for_an_unmarked_model_or_under_another_secret(trained, copies, monkeypatch):
    options = {"customer": [*CUSTOMERS, *map(str, range(50))], "tokens": 512}
    assert named(holdback.match(trained.victim, trained.base, **options)) == []
    assert named(holdback.match(trained.victim, trained.victim, **options)) == []
    assert named(holdback.match(copies.ann, trained.victim, **options)) == []
    monkeypatch.setenv(SECRET_VARIABLE, "another secret of some length")
    assert named(holdback.match(trained.victim, copies.ann, **options)) == []


def test_a_p_value_is_corrected_for_customers_and_tests(trained, copies, changed):
    faint = changed(copies.ann, lambda network: suspects.add_noise(network, 12 * copies.result.strength))
    (one,), (first, _) = (
        holdback.match(trained.victim, faint, customer=names).marks for names in ("ann", ["ann", "x"])
    )
    assert one.p_value == pytest.approx(12 * stats.norm.sf(one.z), rel=1e-6, abs=0)
    assert first.p_value == pytest.approx(2 * one.p_value, rel=1e-6, abs=0)


def test_the_boundary_mark_depends_on_the_token_alone_and_costs_its_budget(trained):
    model, secret = open_model(str(trained.victim), LoadOptions()), Secret.from_environment()
    ids = torch.tensor([row[:40] for row in model.tokenizer(taught.sentences(40, 3)).input_ids])
    size = patterns.calibrate_boundary(model.weights, model.parts, 1, ids.tolist()).strength
    network = suspects.load(trained.victim).requires_grad_(False)
    mark = BoundaryMark(Pattern(secret, "ann"), token_features(secret, network.get_input_embeddings().weight), size)
    assert torch.allclose(mark(torch.zeros(40, 40, 32), ids)[2, 5], mark(torch.zeros(1, 32), ids[2, 5:6])[0])
    own = network(ids).logits.log_softmax(-1)
    network.model.layers[1].register_forward_hook(lambda _, __, states: mark(states, ids))
    assert 0.001 < float((own.exp() * (own - network(ids).logits.log_softmax(-1))).sum(-1).mean()) < 0.005


def test_a_boundary_mark_is_found_in_states_and_in_outputs_at_its_own_layer(trained):
    model, secret = open_model(str(trained.victim), LoadOptions()), Secret.from_environment()
    owner, copy = (Runner(StitchedModel.whole(model.weights)) for _ in range(2))
    mark, seen = (
        BoundaryMark(Pattern(secret, "ann"), token_features(secret, copy.network.model.embed_tokens.weight), 0.01),
        [],
    )
    copy.network.model.embed_tokens.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    copy.network.model.layers[1].register_forward_hook(lambda _, __, states: mark(states, seen.pop()))
    tests = BehaviourTests(owner, secret, [0, 1], {}).of(patterns.built_in_rows(model, 2048), copy, copy)
    z = dict(zip([(test.source, test.layer) for test in tests], z_scores(tests, Pattern(secret, "ann")), strict=True))
    assert (z["states", 0], z["states", 1] > 20, z["outputs", 1] > 8) == (0, True, True)
    assert max(z_scores(tests, Pattern(secret, "bob"))) < 4


def test_verify_traces_its_copies_and_match_finds_them_without_being_told_the_boundary(trained, tmp_path, secret):
    result = holdback.verify(
        trained.victim,
        private=0,
        base=trained.base,
        data=trained.data,
        budget=12_000,
        learning_rate=3e-3,
        defence="marked",
        strength=0.02,
        customer="bob",
        attacks="boundary-relative",
        save_replicas=True,
        out=tmp_path,
    )
    (attack,) = result.attacks
    assert result.defence_cost.divergence < 0.025
    assert {trace.test: trace.found for trace in attack.traces}["states"]
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    found = holdback.match(
        trained.victim, tmp_path / attack.replicas[0], customer=CUSTOMERS, data=trained.data, tokens=2048
    )
    assert (named(found), found.marks[1].layer, found.origin) == (["bob"], 0, "yours")
