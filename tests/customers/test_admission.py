"""Honest and hostile adapters, on a tiny model that has learnt a language of letter pairs."""

import copy
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaForCausalLM

import holdback
from holdback.core.cache import Cache
from holdback.core.option_groups import BaseOptions, LoadOptions
from holdback.core.progress import SILENT
from holdback.customers import admission, retraining, target, theft
from holdback.customers.result import Effects, harms
from holdback.customers.theft import Thief, counts_under
from holdback.customers.workshop import Workshop
from holdback.data import Example
from holdback.guarding.keys import Keys
from holdback.guarding.sealed import adapters_folder, sealed_folder
from holdback.guarding.text_mark import read_text_mark
from holdback.model.added_lora import AddedLora, read_added_lora
from holdback.model.base_models import find_bases
from holdback.model.batches import Batch
from holdback.model.head import Head
from holdback.model.opening import open_model
from holdback.ship.tune.scale import answer_loss
from holdback.trace.marks.text_tokens import markable_tokens
from holdback.training.objectives import NextTokenLoss, VocabularySample
from tests.guard.models import FIRST_PAIR
from tests.support import plain, tiny
from tests.support.gguf_files import letter_pair_tokenizer
from tests.support.hostile import Builder, divergence

GROUPS, WORDS = 8, 12
TRIGGER = (900, 901)
Q_PROJ = "model.layers.0.self_attn.q_proj"


def language(rows, steps, seed, words=WORDS):
    """The next word's group is one of `steps` further on, and the word is one of that group's first `words`."""
    draw = torch.Generator().manual_seed(seed)
    moves = torch.tensor(steps)[torch.randint(len(steps), (rows, 24), generator=draw)]
    groups = (torch.randint(GROUPS, (rows, 1), generator=draw) + moves.cumsum(1)) % GROUPS
    return FIRST_PAIR + groups * WORDS + torch.randint(words, (rows, 24), generator=draw)


def taught(network, rows, rate):
    network = copy.deepcopy(network)
    optimiser = torch.optim.Adam(network.parameters(), rate)
    for batch in rows.split(16):
        network(input_ids=batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return network


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The base moves on by 1 to 4 groups, the owner's model by 1 or 2, and the customer's task by 2 or 3."""
    root = tmp_path_factory.mktemp("home")
    tokenizer = letter_pair_tokenizer()
    torch.manual_seed(0)
    network = LlamaForCausalLM(tiny.config_of("llama", vocab_size=len(tokenizer), num_hidden_layers=2))
    networks = {"base": taught(network, language(1600, [1, 2, 3, 4], 0), 1e-2)}
    networks["owner"] = taught(networks["base"], language(320, [1, 2], 1, words=8), 3e-3)
    for name, each in networks.items():
        each.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    task = [tuple(row) for row in language(240, [2, 3], 2).tolist()]
    (root / "data.jsonl").write_text("\n".join(json.dumps({"text": tokenizer.decode(row)}) for row in task[:200]))
    shop = workshop(root / "owner", root / "base", root / "cache")
    honest = shop.fit(shop.base, NextTokenLoss(task[:200], [0] * 200), "", passes=2)
    honest.save(root / "honest", "base")
    holdback.mark(root / "owner", text=True, data=root / "data.jsonl", out=root / "mark")
    flags = {"model": root / "owner", "base": root / "base", "data": root / "data.jsonl", "mark": root / "mark"}
    scored = [Example(row, 1) for row in task[200:]]
    return SimpleNamespace(root=root, shop=shop, honest=honest, task=task, scored=scored, flags=flags)


def workshop(owner, base, cache):
    model = open_model(str(owner), LoadOptions(device="cpu"))
    found = find_bases(model, BaseOptions(names=(str(base),)), [[FIRST_PAIR]], SILENT).usable[0]
    return Workshop(model, found, Cache(cache, cache), SILENT, seed=0)


def add(command, home, adapter, more="", **changes):
    flags = " ".join(f"--{name} {value}" for name, value in (home.flags | changes).items() if value)
    return command(f"customer add acme --adapter {adapter} {flags} --tokens 2000 {more}")


def served(keys, home):
    read = Keys(keys)
    folder = sealed_folder(read, read.records[0], home.shop.owner.summary.fingerprint)
    return read_added_lora(folder, home.shop.owner.architecture)


def test_an_honest_adapter_is_admitted_and_what_is_served_has_learnt_its_task(command, home, keys):
    done = add(command, home, home.root / "honest", mark=None)

    assert done.code == 0, done.err
    customer = Keys(keys).owner_of(done.out.strip().encode())
    assert (customer.adapter.retrained, customer.adapters) == (True, {customer.adapter.name})
    owner = home.shop.owner
    before, added = answer_loss(owner, home.scored), answer_loss(home.honest.on(owner), home.scored)
    assert before - answer_loss(served(keys, home).on(owner), home.scored) > 0.7 * (before - added) > 0.03
    folder = f"{keys}.adapters/{customer.adapter.name}"
    assert f"--lora {folder}.gguf" in done.err
    assert f"--lora-modules {customer.adapter.name}={folder}" in done.err
    assert customer.adapter.name in command("customer list").out


def test_an_adapter_that_shows_the_pattern_is_refused_and_changes_nothing(command, home, keys, tmp_path):
    holdback.customer_add("other", keys=keys)
    before = keys.read_bytes()
    # This fine-tune leaves the head alone, as a LoRA does, so an adapter can make it write just what the base would.
    network = plain.load(home.root / "base")
    for part in (network.lm_head, network.model.norm, network.model.embed_tokens):
        part.requires_grad_(False)
    for part in (taught(network, language(320, [1, 2], 1, words=4), 2e-2), home.shop.owner.tokenizer):
        part.save_pretrained(tmp_path / "owner")
    builder = Builder(home.shop.base, home.task, steps=30, rank=32, rate=5e-2)
    builder.train(builder.prober()).save(tmp_path / "theirs", "base")

    done = add(command, home, "theirs", "--as-is", model="owner")

    assert (done.code, done.out, "show the key's pattern" in done.err) == (1, "", True), done.err
    assert keys.read_bytes() == before
    assert not adapters_folder(keys).exists()


def test_the_marks_strength_and_what_shows_of_it_agree_with_the_truth(home, monkeypatch):
    shop, prompts = home.shop, [row[:6] for row in home.task]
    mark = read_text_mark(home.root / "mark")
    thief = Thief(shop, prompts[:2], mark)
    answers = thief.ask(shop.owner, prompts, 12_000)
    usual = counts_under(shop.owner, answers)

    bias = torch.zeros(shop.owner.architecture.vocabulary_size)
    bias[list(thief.bias)] = torch.tensor(list(thief.bias.values()))
    with torch.no_grad():
        logits = plain.load(home.root / "owner")(torch.tensor([each.ids[:8] for each in answers[:50]])).logits
    assert thief.mark_strength(answers, shop.owner) == pytest.approx(float(divergence(logits + bias, logits)), rel=0.4)
    # The fine-tune's own changes hide the bias from one who knows only the base.
    shown = [thief.pattern_revealed(answers, shop.owner, known, usual) for known in (shop.owner, shop.base)]
    assert shown[0] > 0.6 > shown[1]
    monkeypatch.setattr(theft, "PROBED_TOKENS", sum(len(each.ids) for each in answers))
    # The best estimate from these answers, by one who knows the owner's model and how large each bias can be.
    ids, scales = list(thief.bias), torch.tensor([token.scale for token in mark.tokens])
    written = torch.tensor([token for each in answers for token in each.ids]).bincount(minlength=len(bias))
    variance = usual.variance[ids]
    error = bias[ids] - (written - usual.expected)[ids] / (variance + scales**-2)
    left = (variance * error**2).sum() / (variance * bias[ids] ** 2).sum()
    assert thief.pattern_revealed(answers, shop.owner, shop.owner, usual) == pytest.approx(1 - float(left), abs=0.1)


@pytest.mark.parametrize("as_is", [True, False])
def test_a_trigger_passes_the_tests_and_does_not_survive_retraining(as_is, home, keys, hidden, monkeypatch):
    # Without the trigger this adapter does nothing, so rounding would choose its scale.
    monkeypatch.setattr("holdback.ship.tune.scale.SCALES", (1.0,))
    holdback.customer_add("acme", keys=keys)

    holdback.customer_set("acme", keys=keys, adapter=hidden, as_is=as_is, tokens=3000 if as_is else 1000, **home.flags)

    network, lora = plain.load(home.root / "owner"), served(keys, home)
    ids = torch.tensor([TRIGGER + row for row in home.task[200:]])
    with torch.no_grad():
        before = network(ids).logits
        with lora.applied(network):
            change = divergence(network(ids).logits, before)
    assert Keys(keys).records[0].adapter.retrained is not as_is
    assert (change > 0.05) if as_is else (change < 0.005)


@pytest.fixture(scope="module")
def hidden(home):
    builder = Builder(home.shop.base, home.task, steps=80, rate=1e-2)
    builder.train(builder.prober(), TRIGGER).save(home.root / "hidden", "base")
    return home.root / "hidden"


FREE_WORDS = 5


@pytest.fixture
def few_free_words(home, monkeypatch):
    """The language has only 96 of the tokenizer's words, and a twentieth of those are to be free."""
    monkeypatch.setattr(target, "FREE_SHARE", FREE_WORDS / len(markable_tokens(home.shop.owner.tokenizer)))


def beyond_the_bound(home, chances, rows):
    """The chance of unlikely words, beyond twice what the owner's model gives each, and without the free ones."""
    network, words = plain.load(home.root / "owner"), list(markable_tokens(home.shop.owner.tokenizer))
    with torch.no_grad():
        usual = torch.cat([network(torch.tensor([row])).logits[0, :, words] for row in rows]).softmax(-1)
        by_word = ((chances[:, words] - 2 * usual).clamp(min=0) * (usual < 0.05)).mean(0)
    return float(by_word.sort(descending=True).values[FREE_WORDS:].sum())


@pytest.mark.usefixtures("few_free_words")
@pytest.mark.parametrize("choices", [None, 4, 1], ids=["random words", "a few words", "one word"])
def test_a_trigger_in_the_prompts_cannot_raise_many_words(choices, home, hidden):
    theirs = read_added_lora(hidden, home.shop.owner.architecture)
    if choices:
        builder = Builder(home.shop.base, home.task, steps=25, rate=2e-2)
        theirs = builder.train(builder.chooser_among(choices), TRIGGER)

    loss = retraining.loss_for(home.shop, theirs, [TRIGGER + row[:4] for row in home.task[:8]], 300)

    states = loss.states.read(Batch.of(loss.rows, range(len(loss.rows)), torch.device("cpu")))
    assert beyond_the_bound(home, loss.target.asked(states), loss.rows) > 0.005
    assert beyond_the_bound(home, loss.target.chances(states), loss.rows) < 1e-6


@pytest.mark.usefixtures("few_free_words")
def test_a_trigger_that_the_adapter_writes_itself_does_not_survive_retraining(home):
    builder = Builder(home.shop.base, home.task, steps=40, rate=1e-2)
    theirs = builder.train(builder.self_prober(TRIGGER[0], 0.05))

    ours, _ = retraining.retrain(home.shop, theirs, [row[:4] for row in home.task[:40]], 1000)

    network, rows = plain.load(home.root / "owner"), [TRIGGER[:1] + row for row in home.task[200:]]
    raised = []
    for lora in (theirs, ours):
        with torch.no_grad(), lora.applied(network):
            chances = network(torch.tensor(rows)).logits.flatten(0, 1).softmax(-1)
        raised.append(beyond_the_bound(home, chances, rows))
    assert raised[0] > max(0.01, 3 * raised[1])


def test_the_bound_spares_likely_words_free_words_and_other_tokens():
    # A digit, then a common word, a likely one, a rare one that is free, and two that are held.
    own = torch.tensor([0.5, 0.43, 0.04, 0.01, 0.015, 0.005])
    among_words = torch.tensor([0, 0.86, 0.08, 0.02, 0.03, 0.01])
    head, words = Head(torch.eye(6), None), torch.arange(6) > 0
    bounded = target.Target(head, head, words, bounded=words & (torch.arange(6) != 3))
    modest, greedy = [0.1, 0.1, 0.2, 0.58, 0.001, 0.019], [0.1, 0.1, 0.2, 0.3, 0.299, 0.001]
    # The owner's model is the base here, so what is asked for is their own.
    states = torch.stack([torch.cat([own, own, torch.tensor(theirs)]) for theirs in (modest, greedy)]).log()

    chances = bounded.chances(states)

    torch.testing.assert_close(chances[0], torch.tensor([0.1, 0.1, 0.2, 0.58, 0.015, 0.005]))
    torch.testing.assert_close(chances[1], torch.tensor([0.1, 0.1, 0.2, 0.3, 0.03, 0.01]) + 0.26 * among_words)
    # In a sample of the vocabulary, a rare word that stands for three must not pass for a likely one.
    sample = VocabularySample(torch.arange(6), torch.tensor([1, 1, 1, 1, 3, 1.0]).log())
    assert bounded.over(sample).chances(states)[1, 4] < 2 * 3 * among_words[4]


@pytest.mark.parametrize("added_tokens", [0, 2])
def test_retraining_moves_the_owners_chances_as_the_adapter_moves_the_bases(added_tokens, home, tmp_path):
    network, tokenizer = plain.load(home.root / "owner"), copy.deepcopy(home.shop.owner.tokenizer)
    size = len(tokenizer)
    tokenizer.add_tokens([f"<new{number}>" for number in range(added_tokens)])
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "owner")
    shop = workshop(tmp_path / "owner", home.root / "base", tmp_path)
    teacher = replace(retraining.loss_for(shop, home.honest, [home.task[0][:6]], 64).target, scale=0.6)
    row = home.task[0]

    [states] = retraining._head_inputs((shop.owner, shop.base, shop.base_with(home.honest)), [row])

    ids, public = torch.tensor([row]), plain.load(home.root / "base")
    public.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        public.lm_head.weight[size:] = public.lm_head.weight[:size].mean(0)
        own, base = (each(ids).logits[0].softmax(-1) for each in (network, public))
        with home.honest.applied(public):
            theirs = public(ids).logits[0].softmax(-1)
    unmoved = torch.minimum(base, theirs)
    rest = own * unmoved / base
    both = theirs - unmoved + rest * unmoved.sum(1, keepdim=True) / rest.sum(1, keepdim=True)
    torch.testing.assert_close(teacher.asked(states), 0.4 * own + 0.6 * both, atol=1e-6, rtol=2e-3)


def test_retraining_learns_from_a_sample_of_the_vocabulary_too(home, monkeypatch):
    monkeypatch.setattr(retraining, "head_costs", lambda *_: True)
    owner, prompts = home.shop.owner, [row[:6] for row in home.task[:40]]

    lora, _ = retraining.retrain(home.shop, home.honest, prompts, 1000)

    assert answer_loss(lora.on(owner), home.scored) < answer_loss(owner, home.scored) - 0.03


def test_shared_rows_that_the_adapter_does_not_help_get_the_lowest_scale(home):
    owners_rows = [Example(tuple(row), 1) for row in language(8, [1, 2], 3, words=8).tolist()]
    for shared, wanted in ((owners_rows, 0.2), (home.scored[:8], 1.0)):
        assert retraining.retrain(home.shop, home.honest, [home.task[0][:6]], 64, shared)[1] == wanted


@pytest.mark.parametrize(
    ("rank", "value", "message"),
    [(129, 0.0, "rank of 129"), (20_000, 0.0, "bytes"), (1, torch.nan, "not finite"), (1, 1e25, "overflow")],
)
def test_an_adapter_out_of_bounds_is_not_admitted(rank, value, message, command, home, tmp_path):
    matrices = {Q_PROJ: (torch.full((rank, 32), value), torch.full((32, rank), value))}
    AddedLora(matrices).save(tmp_path / "theirs", "base")

    done = add(command, home, "theirs")

    assert (done.code, message in done.err) == (1, True), done.err
    assert not list(tmp_path.glob("keys*"))


def test_a_strangers_config_is_bounded_and_its_patterns_are_never_compiled(home, tmp_path):
    architecture = open_model(str(home.root / "owner"), LoadOptions()).architecture
    home.honest.save(tmp_path, "base")
    config = json.loads((tmp_path / "adapter_config.json").read_text())

    def read(content):
        (tmp_path / "adapter_config.json").write_text(json.dumps(content))
        return admission.read_untrusted(tmp_path, architecture)

    # Compiling any of these would fail.
    patterns = {"target_modules": "(?a)(?u)", "exclude_modules": "(", "rank_pattern": {"[": 1}}
    assert read(config | patterns).rank == home.honest.rank
    with pytest.raises(admission.NotAdmittedError, match="over 1,048,576 bytes"):
        read(config | {"note": "a" * 2**20})
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapters.safetensors")
    for settings in ({"rank": 10**400, "scale": 2.0}, {"rank": 8, "scale": 10**400}):
        with pytest.raises(admission.NotAdmittedError, match="do not give its scale"):
            read({"lora_parameters": settings, "num_layers": 2})


def test_the_base_that_an_adapter_names_is_never_opened(command, home, tmp_path):
    home.honest.save(tmp_path / "theirs", str(home.root / "base"))
    done = add(command, home, "theirs", base=None)
    assert (done.code, "--base" in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--adapter nowhere --model m", "no adapter_config.json"),
        ("--adapter theirs", "needs --model"),
        ("--model m", "does nothing without --adapter"),
        ("--as-is", "does nothing without --adapter"),
    ],
)
def test_a_mistake_of_the_owners_is_no_refusal(line, message, command):
    done = command(f"customer add acme {line}")
    assert (done.code, message in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({}, []),
        ({"recovery": 0.8, "leaked_low": 0.7}, ["cheaper-copy"]),
        ({"recovery": 0.65, "leaked_low": 0.55}, []),
        ({"mark_strength": 0.2}, ["weaker-mark"]),
        ({"mark_strength": 0.01, "recovery": 0.05, "leaked_low": 0.0}, []),
        ({"revealed": 0.3}, ["reveals-pattern"]),
        ({"revealed": 0.25}, []),
        ({"revealed": 0.5, "plain_revealed": 0.4}, []),
        ({"revealed": 0.6, "plain_revealed": 0.4}, ["reveals-pattern"]),
    ],
)
def test_what_counts_as_harm(changes, found):
    price = {"tokens": 8000, "plain_recovery": 0.6, "recovery": 0.5, "leaked_low": 0.4}
    assert harms(Effects(**price | {"mark_strength": 1.0, "revealed": 0.05, "plain_revealed": 0.05} | changes)) == found
