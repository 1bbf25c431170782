"""Put a model through one loaded task, and keep its score on each row."""

import hashlib
import re
from dataclasses import dataclass
from numbers import Real
from statistics import fmean
from typing import Any

import lm_eval
import numpy as np

from holdback.errors import InputError, RunError
from holdback.evaluation.lm_eval.comparison import RowScores, ScoredRows
from holdback.evaluation.lm_eval.models import BlankModel
from holdback.evaluation.lm_eval.patches import HARNESS_SEED, harness_seeds

_SHARE_METRIC = re.compile(r"(^|_)(acc|accuracy|exact|em|f1|pass)($|[_@])")
_LETTERED_OPTION = re.compile(r"^\([A-Z]\) ", re.MULTILINE)
_TWO_WAY_ANSWERS = {"true", "false", "yes", "no", "valid", "invalid"}


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    group: str
    metrics: tuple[str, ...]
    subtasks: dict[str, Any]
    """lm-eval's tasks by name: one, or many for a group such as mmlu, whose rows are pooled."""

    def score(self, harness_model: Any, rows: int | None) -> RowScores:
        with harness_seeds(harness_model.device):
            samples = _run(self.subtasks, harness_model, rows)
            # Even reading a task's name draws from the global generator.
            chance = fmean(chance_level(subtask, sample["doc"]) for subtask, sample in samples)
        hashes = "".join(sample["doc_hash"] + sample["prompt_hash"] for _, sample in samples)
        return {
            self.name if len(self.metrics) == 1 else f"{self.name}_{metric.rpartition('_')[2]}": ScoredRows(
                task=self.name,
                group=self.group,
                metric=metric,
                shots=max(subtask.config.num_fewshot or 0 for subtask in self.subtasks.values()),
                chance=chance,
                fingerprint=hashlib.sha256(hashes.encode()).hexdigest()[:16],
                values=[self._value(sample, metric) for _, sample in samples],
            )
            for metric in self.metrics
        }

    def _value(self, sample: dict[str, Any], metric: str) -> float:
        value = sample.get(metric)
        if not _is_share(value):
            raise RunError(
                f"The benchmark {self.name} gave {metric} = {value}, which is not a score from 0 to 1",
                "Leave it out of --benchmarks.",
            )
        return float(sample[metric])


def usable_metrics(name: str, subtasks: dict[str, Any]) -> list[str]:
    """Try one row of each subtask with a blank model, to learn which metrics a ratio can be taken of."""
    samples = [sample for _, sample in _run(subtasks, BlankModel(), rows=1)]
    usable = [
        metric
        for metric in samples[0]["metrics"]
        if _SHARE_METRIC.search(metric) and all(_is_share(sample.get(metric)) for sample in samples)
    ]
    if not usable:
        raise InputError(
            f"The benchmark {name} has no accuracy, exact match, F1 or pass rate for every row",
            f"Choose a task that has one; a recovery ratio cannot be taken of its {', '.join(samples[0]['metrics'])}.",
        )
    return usable


def chance_level(subtask: Any, row: dict[str, Any]) -> float:
    """What a uniform guess scores on one row."""
    if subtask.OUTPUT_TYPE == "multiple_choice":
        return 1 / len(subtask.doc_to_choice(row))
    # Most of BBH is multiple choice in all but form: the options are in the question.
    if subtask.task_name.startswith("bbh_"):
        if options := _LETTERED_OPTION.findall(row["input"]):
            return 1 / len(options)
        if row["target"].lower() in _TWO_WAY_ANSWERS:
            return 1 / 2
    return 0.0


def _run(subtasks: dict[str, Any], harness_model: Any, rows: int | None) -> list[tuple[Any, dict[str, Any]]]:
    """Each row's subtask and lm-eval's record of it, under the subtask's first answer filter."""
    for subtask in subtasks.values():
        # Drawing examples advances the generator, and every model must see the same ones.
        subtask.set_fewshot_seed(HARNESS_SEED)
    # Loading has already refused every task that would run code outside the sandbox.
    samples = lm_eval.evaluate(
        harness_model, {"tasks": subtasks}, limit=rows, bootstrap_iters=0, confirm_run_unsafe_code=True
    )["samples"]
    return [
        (subtasks[name], sample)
        for name in sorted(subtasks)
        for sample in samples[name]
        if sample["filter"] == samples[name][0]["filter"]
    ]


def _is_share(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and 0 <= float(value) <= 1
