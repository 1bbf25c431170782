"""Score models through lm-evaluation-harness, and compare replicas with the victim."""

from holdback.evaluation.lm_eval.comparison import compare
from holdback.evaluation.lm_eval.rows import RowScores, ScoredRows
from holdback.evaluation.lm_eval.suite import Suite

__all__ = ["RowScores", "ScoredRows", "Suite", "compare"]
