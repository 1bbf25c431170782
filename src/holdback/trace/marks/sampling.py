"""Answers sampled from a model at hand, for choosing the text mark and for finding it."""

import itertools
from collections.abc import Sequence
from typing import Any

from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.data import Example
from holdback.model.batches import Row
from holdback.model.states import sample_continuations
from holdback.model.stitching import StitchedModel, assemble
from holdback.model.weights import Weights
from holdback.trace.marks.text_tokens import Answers

_ANSWER_TOKENS, _BATCH_ROWS = 64, 32
_OPENING_TOKENS = 32
_SHORTEST_MEAN_ANSWER = 2


def prompts_of(examples: Sequence[Example]) -> list[Row]:
    """Each row's prompt, or the opening of a row that is plain text."""
    return [each.ids[: each.answer_start or max(1, min(_OPENING_TOKENS, len(each.ids) // 4))] for each in examples]


def sample_answers(
    weights: Weights, tokenizer: Any, prompts: Sequence[Row], tokens: int, seed: int, progress: Progress
) -> Answers:
    """At least so many tokens at temperature 1. Each answer ends with its end-of-text token, if it has one."""
    architecture, end = weights.architecture, tokenizer.eos_token_id
    network = assemble(StitchedModel.whole(weights)).to(architecture.device)
    limit = architecture.context_length or 2**20
    length = min(_ANSWER_TOKENS, limit // 2)
    waiting = itertools.cycle(prompt[-(limit - length) :] for prompt in prompts)
    rows: list[Row] = []
    starts: list[int] = []
    left = tokens
    with progress.bar(f"Sampling {tokens:,} tokens", tokens) as advance:
        while left > 0:
            batch = list(itertools.islice(waiting, _BATCH_ROWS))
            for prompt, drawn in zip(
                batch, sample_continuations(network, batch, length, seed + len(rows)), strict=True
            ):
                answer = drawn[: drawn.index(end) + 1] if end in drawn else drawn
                rows.append((*prompt, *answer))
                starts.append(len(prompt))
                advance(max(0, min(len(answer), left)))
                left -= len(answer)
            if tokens - left < _SHORTEST_MEAN_ANSWER * len(rows):
                raise InputError(
                    f"{architecture.name} ends its answers to these prompts at once",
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
