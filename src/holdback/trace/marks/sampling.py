"""Answers sampled from a model at hand, for choosing the text mark and for finding it."""

from collections.abc import Sequence
from typing import Any

from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.model.answerer import Answerer
from holdback.model.batches import Row
from holdback.model.decoding import AnswerRequest
from holdback.model.opening import Model
from holdback.trace.marks.text_tokens import Answers

_ANSWER_TOKENS = 64
_ANSWERS_TO_JUDGE_BY = 128
_SHORTEST_MEAN_ANSWER = 2


def sample_answers(model: Model, prompts: Sequence[Row], tokens: int, seed: int, progress: Progress) -> Answers:
    """At least so many tokens at temperature 1. Each answer ends with its end-of-text token, if it has one."""
    context = model.row_limit(2**20)
    request = AnswerRequest(max_tokens=min(_ANSWER_TOKENS, context // 2))
    asked = [tuple(prompt[request.max_tokens - context :]) for prompt in prompts]
    answerer = Answerer(model, request, asked, request.max_tokens, counts_prompts=False)
    with progress.bar(f"Sampling {tokens:,} tokens", tokens) as advance:
        for gained in answerer.draw_up_to(tokens):
            advance(gained)
            lengths = [len(answer.ids) for answer in answerer.answers]
            if len(lengths) >= _ANSWERS_TO_JUDGE_BY and sum(lengths) < _SHORTEST_MEAN_ANSWER * len(lengths):
                raise InputError(
                    f"{model.source.name} ends its answers to these prompts at once",
                    "Give --data with prompts like those that it was tuned on.",
                )
    answers = answerer.answers
    return Answers([[*each.prompt, *each.ids] for each in answers], [len(each.prompt) for each in answers])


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
