"""What each copier is given, and that it gets nothing else."""

import dataclasses

import pytest
import torch

from holdback.attacks.interface import Given, PublicWeights
from holdback.attacks.relatives import Relative
from holdback.evaluation.lineup import line_up
from holdback.evaluation.oracle import Oracle
from holdback.evaluation.presets import resolve
from holdback.evaluation.queries import Queries, make_queries, read_texts
from holdback.inputs import open_victim
from holdback.model.assembly import assemble
from holdback.model.batches import Batch
from holdback.model.head import read_head
from holdback.model.opening import open_relative
from holdback.model.stitching import StitchedModel
from holdback.run.process_group import ProcessGroup
from holdback.run.progress import SILENT
from holdback.run.run import Run
from holdback.settings.verify import COPIERS, VerifySettings
from holdback.training.trainee import Hardware, Trainee
from tests.support import plain, tiny

TEAM = ProcessGroup(torch.device("cpu"))
PRIVATE = (0, 2)


@pytest.fixture(scope="module")
def settings(trained):
    return VerifySettings(model=str(trained.victim), private="0,2", device="cpu")


@pytest.fixture(scope="module")
def victim(settings):
    return open_victim(settings, SILENT)


@pytest.mark.parametrize("name", COPIERS)
def test_no_copier_reads_a_private_tensor(name, victim, settings, trained, monkeypatch):
    base = open_relative(victim, str(trained.base), named_by_user=True)
    (copier,) = line_up(settings, (name,), Relative(base, StitchedModel.whole(base.weights), "base")).copiers
    asked, read = [], victim.weights.files.read
    monkeypatch.setattr(victim.weights.files, "read", lambda names: asked.extend(names) or read(names))

    given = Given(PublicWeights(victim.weights, PRIVATE), "answers", "boundary", base.weights)
    approach = copier.approach(given, 0)
    replica, true = assemble(approach.stitched).state_dict(), plain.load(trained.victim).state_dict()

    public = {name for name in true if victim.architecture.layer_of(name) not in PRIVATE}
    assert set(asked) == public == {name for name in true if torch.equal(replica[name], true[name])}
    assert approach.objective == ("boundary" if copier.sees_boundary else "answers")
    assert approach.trained == (None if name in ("finetune", "skip") else PRIVATE)


def test_asking_for_a_private_part_is_an_error(victim):
    with pytest.raises(PermissionError):
        PublicWeights(victim.weights, PRIVATE).layer(2)
    with pytest.raises(PermissionError):
        PublicWeights(victim.weights, PRIVATE, has_shell=False).shell()


@pytest.mark.parametrize("family", ["llama", "gemma2", "falcon", "gpt2"])
def test_stored_answers_are_the_victims_own(family, tiny_folder, tmp_path):
    """The true model has the least loss that there is: none at the boundary, and its own entropy on logits."""
    victim = open_victim(VerifySettings(model=str(tiny_folder(family)), private="0", device="cpu"), SILENT)
    rows, hardware = tiny.random_rows(6), Hardware(TEAM)
    head = read_head(victim.architecture, victim.weights.shell())
    oracle = Oracle(victim, head, Queries(rows, [0] * 6, 0), "logits", hardware, Run(tmp_path).cache("copiers"))
    trainee, batch = (
        Trainee.of(StitchedModel.whole(victim.weights), None, hardware),
        Batch.of(rows, [4, 1, 2], TEAM.device),
    )

    def loss(objective):
        oracle.prepare(objective, SILENT)
        return trainee.run(lambda: objective.loss(trainee, batch)).item()

    network = plain.load(tiny_folder(family))
    wanted = torch.cat([plain.log_probabilities(network, (*rows[row], 0)) for row in batch.rows])
    assert loss(oracle.answers) == pytest.approx(-(wanted.exp() * wanted).sum().item(), rel=1e-5)
    assert loss(oracle.boundary(PRIVATE)) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("outputs", ["logits", "text"])
@pytest.mark.parametrize("budget", [500, 9000])
def test_queries_fill_the_budget_and_hold_no_scoring_row(victim, settings, tmp_path, outputs, budget):
    """The data repeats each row, and runs out, so that the victim has to write the rest."""
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(f'"Ann takes the hat of number {n}."\n' for n in range(40)) * 3)
    changes = {"data": (str(data),), "budget": budget, "outputs": outputs, "deployment": "hosted"}
    settings = dataclasses.replace(settings, **changes)
    texts = read_texts(victim, settings, resolve(settings))

    queries = make_queries(victim, settings, texts, Run(tmp_path).cache("copiers"), TEAM, SILENT)

    assert len(set(texts.scoring)) == 10
    assert not set(texts.scoring) & set(queries.rows)
    assert budget - 2 < queries.tokens <= budget
    own = 0 if outputs == "text" else min(budget, sum(len(example.ids) for example in texts.for_queries))
    assert queries.sampled_tokens == pytest.approx(budget - own, abs=1)
