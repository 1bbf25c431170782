"""Score models through lm-evaluation-harness, and compare surrogates with the victim."""

from holdback.decide.lm_eval.comparison import RowScores, ScoredRows, compare
from holdback.decide.lm_eval.suite import Suite

__all__ = ["RowScores", "ScoredRows", "Suite", "compare"]
