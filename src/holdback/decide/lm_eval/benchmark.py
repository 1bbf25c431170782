"""Put a model, or a blank for trying tasks out, through one loaded task, and keep its score on each row."""

import copy
import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from statistics import fmean
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from holdback.core.cache import Cache, digest
from holdback.core.errors import InputError, RunError
from holdback.core.process_group import ProcessGroup
from holdback.decide.lm_eval.comparison import RowScores, ScoredRows
from holdback.decide.lm_eval.patches import HARNESS_SEED, harness_seeds, weights_left_alone

_PART_LIKELIHOODS, _PART_GENERATIONS = 256, 32
"""Requests in a part, which is what one process takes at a time and what is kept. No batch spans two."""
_BATCH_LOGITS = {"cpu": 2**26, "other": 2**29}
_BATCH_CONTEXT_TOKENS = 32_768


class HarnessModel(HFLM):  # type: ignore[misc]
    """lm-eval's wrapper, made to cope with any context length, to batch, and to share out and keep its work.

    Every process asks the same questions and gets all the answers, through `cache`.
    """

    def __init__(self, model: Any, tokenizer: Any, world: ProcessGroup | None, cache: Cache | None) -> None:
        # The wrapper sets a padding token on its tokenizer.
        with weights_left_alone(model):
            super().__init__(pretrained=model, tokenizer=copy.deepcopy(tokenizer), batch_size=1)
        self._group, self._parts = world or ProcessGroup(self.device), cache
        self._embeddings = len(model.get_input_embeddings().weight)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        return [tuple(each) for each in self._in_parts(super().loglikelihood, requests, _PART_LIKELIHOODS)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        return self._in_parts(self._generate, [self._with_room_for_prompt(r) for r in requests], _PART_GENERATIONS)

    def _in_parts(self, answer: Callable[[list[Any]], Any], requests: list[Any], size: int) -> list[Any]:
        parts = [requests[start : start + size] for start in range(0, len(requests), size)]
        if (cache := self._parts) is None:
            return [each for part in parts for each in answer(part)]
        named = {digest([request.args for request in part], number): part for number, part in enumerate(parts)}
        for name in self._group.share_of(list(named)):
            if cache.read(name, list[Any]) is None:
                cache.write(name, answer(named[name]))
        self._group.barrier()
        return [each for name in named for each in cache.read(name, list[Any]) or ()]

    def _generate(self, requests: list[Any]) -> Any:
        longest = max(len(self.tok_encode(each.args[0])) + each.args[1]["max_gen_toks"] for each in requests)
        # A model that keeps no keys and values may let the padding on the left into its state.
        pads = self.tokenizer.pad_token_id < self._embeddings and not getattr(self.model, "_is_stateful", False)
        self.batch_size_per_gpu = max(1, pads * _BATCH_CONTEXT_TOKENS // min(longest, self.max_length))
        return super().generate_until(requests)

    def _with_room_for_prompt(self, request: Any) -> Any:
        prompt, options = request.args
        options = normalize_gen_kwargs(options, self.max_gen_toks)
        options["max_gen_toks"] = min(options["max_gen_toks"], self.max_length // 2)
        fitted = copy.copy(request)
        fitted.arguments = (prompt, options)
        return fitted

    def _model_generate(self, *arguments: Any, **options: Any) -> Any:
        # Under torchrun, transformers may otherwise wait at every token for ranks that are not generating.
        return super()._model_generate(*arguments, **options, synced_gpus=False)

    def _loglikelihood_tokens(self, requests: list[Any], *arguments: Any, **options: Any) -> Any:
        length = self.max_length
        fitted = [(text, prompt + answer[:-length], answer[-length:]) for text, prompt, answer in requests]
        longest = min(length, max((len(prompt) + len(answer) for _, prompt, answer in fitted), default=1))
        logits = _BATCH_LOGITS.get(self.device.type, _BATCH_LOGITS["other"])
        self.batch_size_per_gpu = max(1, logits // (longest * self._embeddings))
        results = super()._loglikelihood_tokens(fitted, *arguments, **options)
        # lm-eval would pick the first option every time, and a broken surrogate would pass for a weak one.
        if any(math.isnan(log_likelihood) for log_likelihood, _ in results):
            raise RunError(
                "A model gave NaN log-probabilities on a benchmark",
                "Use a wider floating-point type, or a lower learning rate if it is a surrogate.",
            )
        return results


class BlankModel(LM):  # type: ignore[misc]
    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return ["none"] * len(requests)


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
