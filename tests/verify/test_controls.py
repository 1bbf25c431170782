"""Cases on a real model whose right verdicts are known."""

import functools

import holdback

verify = functools.partial(holdback.verify, "EleutherAI/pythia-14m", scoring_rows=16, max_tokens=64, device="cpu")


def test_nothing_private_leaks():
    result = verify(private="none", copiers="finetune", budget=1000, learning_rate=3e-3)
    assert (result.verdict, result.copiers[0].tokens_to_copy) == ("leaks", 0)


def test_a_starved_budget_is_inconclusive():
    result = verify(private=0, copiers="finetune", budget=300, learning_rate=3e-3)
    assert result.verdict == "inconclusive"


def test_a_fully_private_model_holds():
    result = verify(private="everything", budget=8000, learning_rate=5e-3, batch_tokens=128)
    assert result.verdict == "holds", result.copiers[0].reason


def test_the_boundary_of_a_prefix_with_huge_states_is_still_fitted():
    """By layer 2 the first token's state is many times the others'. A fit that neglects it loses to the baseline."""
    (boundary,) = verify(private="0-2", copiers="boundary", budget=8000, learning_rate=3e-3).copiers
    assert boundary.advantage > 0
