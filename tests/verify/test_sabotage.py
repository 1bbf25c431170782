"""An attack that was kept from learning is no evidence, whatever else it shows."""

import pytest
import torch

from holdback.decide.engine.surrogates import SurrogateTrainer
from holdback.training.objectives import RowStates
from holdback.training.schedule import Schedule


def no_learning_rate(patch):
    patch.setattr(Schedule, "rate", lambda *_: 0.0)


def no_gradient(patch):
    backward = torch.Tensor.backward
    patch.setattr(torch.Tensor, "backward", lambda loss: backward(loss * 0))


def shuffled_targets(patch):
    read, generator = RowStates.read, torch.Generator().manual_seed(0)

    def shuffled(self, batch):
        states = read(self, batch)
        return states[torch.randperm(len(states), generator=generator)]

    patch.setattr(RowStates, "read", shuffled)


@pytest.fixture(scope="module")
def options(trained):
    return {"private": 0, "base": trained.base, "budget": 1200, "batch_tokens": 128}


@pytest.mark.parametrize("sabotage", [no_learning_rate, no_gradient, shuffled_targets])
def test_a_sabotaged_attack_never_holds_beside_a_sound_baseline(verify, options, monkeypatch, sabotage):
    train = SurrogateTrainer.train

    def train_attacks_badly(self, training, rate):
        with monkeypatch.context() as patch:
            if training.folder != "baseline":
                sabotage(patch)
            return train(self, training, rate)

    monkeypatch.setattr(SurrogateTrainer, "train", train_attacks_badly)
    result = verify(**options, attacks="boundary,boundary-relative,relative,finetune")
    assert "holds" not in {result.verdict, *(attack.verdict for attack in result.attacks)}
    # Borrowing from the base can leak with no training at all.
    failed = [attack for attack in result.attacks if not (attack.base and attack.verdict == "leaks")]
    assert {attack.verdict for attack in failed} == {"inconclusive"}
    # Shuffled states still show where the states lie on average.
    assert sabotage is shuffled_targets or {attack.check for attack in failed} == {"did-not-learn"}


def test_nor_does_it_when_the_baseline_is_sabotaged_too(verify, options, monkeypatch):
    no_gradient(monkeypatch)
    result = verify(**{**options, "budget": 500}, attacks="boundary,finetune")
    assert {(attack.verdict, attack.check) for attack in result.attacks} == {("inconclusive", "idle-baseline")}


@pytest.mark.parametrize(("epsilon", "check"), [(0.2, "missing-attack"), (1, "loose-tolerance")])
def test_an_attack_that_holds_is_not_enough(verify, trained, tiny_folder, epsilon, check):
    result = verify(private=0, base=trained.base if epsilon == 1 else tiny_folder(), epsilon=epsilon, attacks="align")
    assert (result.attacks[0].verdict, result.verdict) == ("holds", "inconclusive")
    assert check in {requirement.check for requirement in result.assessment.requirements}
