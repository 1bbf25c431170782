"""Cases on trained models whose right verdicts are known."""

import pytest

import holdback

PYTHIA = "EleutherAI/pythia-14m"


def test_nothing_private_leaks(verify):
    result = verify(private="none", attacks="finetune", budget=1000)
    assert (result.verdict, result.attacks[0].tokens_to_copy) == ("leaks", 0)


def test_a_starved_budget_is_inconclusive(verify):
    result = verify(private=0, attacks="finetune", budget=300)
    assert result.verdict == "inconclusive"


def test_a_fully_private_model_holds(verify):
    result = verify(private="everything", budget=8000, learning_rate=5e-3, batch_tokens=128)
    assert result.verdict == "holds", result.attacks[0].reason


@pytest.mark.hub_model(PYTHIA)
def test_the_boundary_of_a_prefix_with_huge_states_is_still_fitted():
    """By layer 2 the first token's state is many times the others'. A fit that neglects it loses to the baseline."""
    options = {"budget": 8000, "learning_rate": 3e-3, "scoring_rows": 16, "max_tokens": 64, "device": "cpu"}
    (boundary,) = holdback.verify(PYTHIA, private="0-2", attacks="boundary", **options).attacks
    assert boundary.advantage > 0
