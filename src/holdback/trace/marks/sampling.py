"""Answers sampled from a model at hand, for choosing the text mark and for finding it."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.model.batches import Row
from holdback.model.decoding import AnswerRequest, batch_limit, decode
from holdback.model.opening import Model
from holdback.model.stitching import StitchedModel, assemble
from holdback.trace.marks.text_tokens import Answers

_ANSWER_TOKENS = 64
_SPARE_ROWS = 3
_SHORTEST_MEAN_ANSWER = 2


def sample_answers(model: Model, prompts: Sequence[Row], tokens: int, seed: int, progress: Progress) -> Answers:
    """At least so many tokens at temperature 1. Each answer ends with its end-of-text token, if it has one."""
    context = model.row_limit(2**20)
    request = AnswerRequest(max_tokens=min(_ANSWER_TOKENS, context // 2))
    prompts = [prompt[request.max_tokens - context :] for prompt in prompts]
    most_rows = batch_limit(model.architecture, max(map(len, prompts)) + request.max_tokens)
    model.parts.clear()
    network = assemble(StitchedModel.whole(model.weights)).eval().to(model.architecture.device)
    waiting = itertools.cycle(prompts)
    rows: list[list[int]] = []
    starts: list[int] = []
    written = 0
    with progress.bar(f"Sampling {tokens:,} tokens", tokens) as advance:
        while written < tokens:
            usual = written / len(rows) if rows else request.max_tokens
            count = min(most_rows, _SPARE_ROWS + math.ceil((tokens - written) / usual))
            batch = [list(prompt) for prompt in itertools.islice(waiting, count)]
            generators = [random.Random(f"{seed} {len(rows) + place}") for place in range(count)]
            starts += map(len, batch)
            steps = decode(model, network, batch, generators, request)
            for step in steps:
                batch[step.row].append(step.token)
            rows += batch
            advance(min(len(steps), tokens - written))
            written += len(steps)
            if len(rows) >= most_rows and written < _SHORTEST_MEAN_ANSWER * len(rows):
                raise InputError(
                    f"{model.source.name} ends its answers to these prompts at once",
                    "Give --data with prompts like those that it was tuned on.",
                )
    return Answers(rows, starts)


def retokenised(answers: Answers, source: Any, target: Any, longest: int) -> Answers:
    """The same text in another tokenizer's tokens, without special tokens."""
    rows, starts = [], []
    for row, start in zip(answers.rows, answers.starts, strict=True):
        prompt, whole = (_encode(target, source.decode(ids, skip_special_tokens=True)) for ids in (row[:start], row))
        if len(whole[:longest]) > max(len(prompt), 1):
            rows.append(whole[:longest])
            starts.append(len(prompt))
    return Answers(rows, starts)


def prompts_for(target: Any, prompts: Sequence[Row], source: Any) -> list[Row]:
    encoded = (_encode(target, source.decode(prompt, skip_special_tokens=True)) for prompt in prompts)
    return [prompt for prompt in encoded if prompt]


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text)["input_ids"])
