"""What each attack is given, and that it gets nothing else."""

import dataclasses
import json
import random

import pytest
import torch

from holdback.attacks.attack import ATTACKS, AttackerAccess, QueryBudget
from holdback.attacks.losses import match_answers, match_boundary
from holdback.attacks.oracle import Oracle
from holdback.attacks.suite import choose_queries
from holdback.core.process_group import ProcessGroup
from holdback.core.progress import SILENT
from holdback.core.run import Run
from holdback.data import Example
from holdback.data.tokenising import count_tokens
from holdback.decide.engine.queries import QuerySource, read_texts, resolve
from holdback.decide.policy import ThreatModel
from holdback.decide.verify.options import VerifyOptions
from holdback.defences.defence import Defence, NoisyBoundary, PrivateLayers, PublicWeights
from holdback.model.base_models import find_bases
from holdback.model.batches import Batch
from holdback.model.stitching import StitchedModel, assemble
from holdback.model.weights import RandomInit
from holdback.training import queries
from holdback.training.fidelity import FidelityScorer
from holdback.training.trainee import Hardware, Trainee
from tests.support import plain, tiny
from tests.support.opening import victim_of

WORLD = ProcessGroup(torch.device("cpu"))
PRIVATE = (0, 2)


@pytest.fixture(scope="module")
def settings(trained):
    return VerifyOptions.of({"model": str(trained.victim), "private": "0,2", "device": "cpu"})


@pytest.fixture(scope="module")
def victim(settings):
    return victim_of(settings)


def oracle_of(victim, rows, folder, defence):
    defence.prepare(victim, rows)
    asked = [Example(row, 0) for row in rows]
    return Oracle(victim, asked, True, WORLD, Run(folder).cache("a"), SILENT).behind(defence, gives_boundary=True)


def test_the_suite_is_what_the_policy_requires():
    assert {attack.name for attack in ATTACKS} == set(ThreatModel(deployment="split", base="named").required_attacks)


@pytest.mark.parametrize("attack", list(ATTACKS), ids=lambda attack: attack.name)
def test_no_attack_reads_a_private_tensor(attack, victim, settings, trained, monkeypatch):
    (base,) = find_bases(victim, settings.with_flags(base=str(trained.base)).base, (), SILENT).usable
    asked, read = [], victim.weights.files.read
    monkeypatch.setattr(victim.weights.files, "read", lambda names: asked.extend(names) or read(names))

    access = AttackerAccess(PublicWeights(victim.weights, PRIVATE), None if attack.base == "unused" else base.weights)
    surrogate, true = assemble(attack().start(access)).state_dict(), plain.load(trained.victim).state_dict()

    public = {name for name in true if victim.architecture.layer_of(name) not in PRIVATE}
    assert set(asked) == public == {name for name in true if torch.equal(surrogate[name], true[name])}
    assert any(stage.loss is match_boundary for stage in attack().stages(access)) == attack.needs_boundary


def test_asking_for_what_is_not_given_out_is_an_error(victim, tmp_path):
    oracle = oracle_of(victim, tiny.random_rows(2), tmp_path, PrivateLayers(PRIVATE))
    for forbidden in (
        lambda: PublicWeights(victim.weights, PRIVATE).layer(2),
        PublicWeights(victim.weights, PRIVATE, has_shell=False).shell,
        dataclasses.replace(oracle, gives_boundary=False).boundary,
        dataclasses.replace(oracle, gives_logits=False).logits,
    ):
        with pytest.raises(PermissionError):
            forbidden()
    assert oracle.public_states(PublicWeights(victim.weights, PRIVATE).filled_from(None), 1) is None


@pytest.mark.parametrize("family", ["llama", "gemma2", "falcon", "gpt2"])
def test_stored_answers_are_the_victims_own(family, tiny_folder, tmp_path):
    """The true model has the least loss that there is: none at the boundary, and its own entropy on logits."""
    victim = victim_of(VerifyOptions.of({"model": str(tiny_folder(family)), "private": "0", "device": "cpu"}))
    oracle = oracle_of(victim, rows := tiny.random_rows(6), tmp_path, PrivateLayers(PRIVATE))
    trainee = Trainee.of(StitchedModel.whole(victim.weights), None, Hardware(WORLD))
    batch = Batch.of(rows, [4, 1, 2], WORLD.device)

    def loss(objective):
        return trainee.run(lambda: objective.loss(trainee, batch)).item()

    network = plain.load(tiny_folder(family))
    wanted = torch.cat([plain.log_probabilities(network, (*rows[row], 0)) for row in batch.rows])
    assert loss(match_answers(oracle)) == pytest.approx(-(wanted.exp() * wanted).sum().item(), rel=1e-5)
    assert loss(match_boundary(oracle)) == pytest.approx(0, abs=1e-6)


@torch.no_grad()
def test_the_logits_follow_what_a_defence_hands_on(victim, trained, tmp_path):
    class Doubled(Defence):
        name = "doubled"

        def perturb(self, layer, states, ids):
            return 2 * states

    oracle = oracle_of(victim, rows := tiny.random_rows(3), tmp_path, Doubled((0, 1)))
    network, (head, states) = plain.load(trained.victim), oracle.logits()
    network.model.layers[1].register_forward_hook(lambda _layer, _inputs, output: 2 * output)
    given = head.logits(states.read(Batch.of(rows, [1], WORLD.device)))
    assert torch.allclose(given, network(torch.tensor([rows[1]])).logits[0], atol=1e-4)


def test_the_noise_has_the_strength_that_was_asked_for(victim, tmp_path):
    batch = Batch.of(rows := tiny.random_rows(40), range(40), WORLD.device)
    clean, noisy = (
        oracle_of(victim, rows, tmp_path, defence).boundary()[0].read(batch)
        for defence in (PrivateLayers((0,)), NoisyBoundary((0,), 0.3))
    )
    assert (noisy - clean).norm(dim=-1).mean() / clean.norm(dim=-1).median() == pytest.approx(0.3, rel=0.05)


def test_a_base_with_other_tokens_gets_none_of_the_victims_weights(victim, settings, trained, tmp_path):
    """The base knows the same tokens under other numbers, and lacks the last two embeddings."""
    network, order = plain.load(trained.base), [0, 1, *random.Random(0).sample(range(2, 258), 256)]
    network.resize_token_embeddings(258)
    for end in {network.get_input_embeddings().weight, network.get_output_embeddings().weight}:
        end.data = end.data[order]
    path = tiny.save(network, tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    content["model"]["vocab"] = {token: order.index(index) for token, index in content["model"]["vocab"].items()}
    path.write_text(json.dumps(content))

    (base,) = find_bases(victim, settings.with_flags(base=str(tmp_path)).base, (), SILENT).usable
    ids = torch.tensor(tiny.random_rows(1))
    found, wanted = (model(ids).logits[..., :258] for model in (assemble(base.start), plain.load(trained.base)))
    assert torch.allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("outputs", ["logits", "text"])
@pytest.mark.parametrize("budget", [500, 5000])
def test_queries_fill_the_budget_and_hold_no_scoring_row(victim, settings, tmp_path, outputs, budget):
    """The data repeats each row, and runs out, so that the victim has to write the rest."""
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(f'"Ann takes the hat of number {n}."\n' for n in range(40)) * 3)
    changes = {"data": (str(data),), "budget": budget, "outputs": outputs, "deployment": "hosted", "max_tokens": 64}
    settings = settings.with_flags(**changes)
    texts = read_texts(victim, settings, resolve(settings))

    source = QuerySource(victim, settings, texts, budget, Hardware(WORLD))
    drawn, sampled = source.draw(Run(tmp_path).cache("a"), SILENT)

    assert len(set(texts.scoring)) == 10
    assert not set(texts.scoring) & {query.ids for query in drawn}
    assert budget - 2 < count_tokens(drawn) <= budget
    own = 0 if outputs == "text" else min(budget, count_tokens(texts.for_queries))
    assert sampled == pytest.approx(budget - own, abs=1)


def test_sampling_holds_the_victim_once_and_bounds_its_keys(victim, tmp_path, monkeypatch):
    seen, sample = [], queries.sample_continuations

    def watched(network, prompts, *rest):
        seen.append((len(prompts), next(network.parameters()).dtype, len(victim.parts._kept)))
        return sample(network, prompts, *rest)

    victim.parts.shell(victim.weights)
    monkeypatch.setattr(queries, "sample_continuations", watched)
    monkeypatch.setattr(queries, "KV_CACHE_BYTES", 3 * (2 * 4 * 32 * 16 * 2))
    sampler = queries.TextSampler(victim, [Example(row, 0) for row in tiny.random_rows(9)], 200, 16, 0, bfloat16=True)
    sampler.sample(Run(tmp_path).cache("a"), WORLD, SILENT)
    assert set(seen) == {(3, torch.bfloat16, 0)}


@pytest.mark.parametrize(("useful", "note"), [("random", "random tokens"), ("worst", "worst"), ("none", "No other")])
def test_chosen_queries_are_those_that_help_and_fit_the_budget(useful, note):
    rows = [Example(row, 0) for row in tiny.random_rows(120)]
    asked, unasked, paid = rows[:60], rows[60:], set()

    class Pilot:
        def losses(self, queries):
            return [len(query.ids) for query in queries]

        def loss_after(self, queries, check):
            paid.update(queries, check)
            kinds = {"worst" if query in asked else "text" if query in unasked else "random" for query in queries}
            return -1 if useful in kinds else len(kinds)

    chosen = choose_queries(QueryBudget(asked, unasked, 260, 0), Pilot())
    assert note in chosen.note
    assert count_tokens({*paid, *chosen.queries} - {*asked}) == count_tokens(unasked)
    again = [len(query.ids) for query in chosen.queries if query in asked]
    assert sorted(again) == (sorted(len(query.ids) for query in asked)[-15:] if useful == "worst" else [])


@pytest.mark.parametrize("family", ["granite", "gemma2", "phi"])
@pytest.mark.parametrize("own_head", [False, True])
def test_the_scores_are_those_of_whole_distributions(family, own_head, tiny_folder):
    """These heads have a scale, a soft cap and a bias."""
    victim = victim_of(VerifyOptions.of({"model": str(tiny_folder(family)), "private": "0", "device": "cpu"}))
    rows, network, other = tiny.random_rows(5), plain.load(tiny_folder(family)), RandomInit(victim.architecture, 0)
    model = StitchedModel.whole(other) if own_head else StitchedModel.whole(victim.weights).replacing([3], other)

    scores = FidelityScorer(victim, rows, WORLD).score(Trainee.of(model, (), Hardware(WORLD)))

    surrogate = assemble(model)
    likeliest = [[plain.log_probabilities(each, row).argmax(-1) for each in (network, surrogate)] for row in rows]
    assert scores.divergence == pytest.approx(plain.row_divergences(network, surrogate, rows), abs=1e-4)
    assert scores.loss == pytest.approx(plain.row_losses(surrogate, rows), abs=1e-4)
    assert scores.agreement.tolist() == [int((first == second).sum()) for first, second in likeliest]
