"""When the attacks of a plan get more rows."""

from types import SimpleNamespace

import pytest

from holdback.decide.plan.cheap_attacks import AttackScorer


def attack(recovery, stderr, query_tokens=0):
    return SimpleNamespace(recovery=recovery, stderr=stderr, query_tokens=query_tokens)


@pytest.mark.parametrize(
    ("other", "more"),
    [
        (attack(0.84, 0.02), False),
        (attack(0.84, 0.1), True),
        (attack(0.05, 0.01), True),
        (attack(0.99, 0.001, query_tokens=4096), True),
    ],
)
def test_a_vague_attack_gets_more_rows_unless_another_clearly_leaks_with_no_query(other, more):
    scorer = AttackScorer.__new__(AttackScorer)
    scorer.epsilon = 0.2
    assert scorer._needs_more_rows([attack(0.17, 0.04), other]) is more
