"""How strongly to add an adapter that was trained on the base to a fine-tune.

What both have learnt, such as the form of an answer, counts twice at a scale of 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from holdback.core.errors import InputError
from holdback.data import Example
from holdback.model.added_lora import AddedLora
from holdback.model.head import read_head
from holdback.model.opening import Model
from holdback.model.states import capture_states, sample_continuations
from holdback.model.stitching import PartCache, StitchedModel, assemble
from holdback.training.head_loss import head_loss
from holdback.training.queries import prompt_of

SCALES = (1.0, 0.8, 0.6, 0.4, 0.2)
_SCORED_TOKENS = 2048
_ANSWER_TOKENS = 48
_PROMPTS_AT_ONCE = 16


@dataclass(frozen=True)
class Scale:
    value: float
    losses: dict[float, float]
    """On the examples' answers, in nats a token, for each scale that was tried."""


def choose_scale(model: Model, lora: AddedLora, examples: Sequence[Example]) -> Scale:
    """Steps down from 1 for as long as the loss falls. `examples` are the customer's rows, or `sample_answers`."""
    scored = _first_tokens(examples, _SCORED_TOKENS)
    losses: dict[float, float] = {}
    best = SCALES[0]
    for scale in SCALES:
        loss = answer_loss(lora.scaled(scale).on(model), scored)
        losses[scale] = loss if math.isfinite(loss) else math.inf
        if losses[scale] > losses[best]:
            break
        best = scale
    if losses[best] == math.inf:
        raise InputError("With the adapter, the model's outputs are not finite", "Ask for one that was trained anew.")
    return Scale(best, losses)


def _first_tokens(examples: Sequence[Example], tokens: int) -> list[Example]:
    taken = []
    for example in examples:
        if tokens > 0 and len(example.ids) > max(1, example.answer_start):
            taken.append(example)
            tokens -= len(example.ids) - example.answer_start
    if not taken:
        raise InputError("No row has an answer to choose the adapter's scale on", "Give rows with their answers.")
    return taken


@torch.no_grad()
def answer_loss(model: Model, examples: Sequence[Example]) -> float:
    """In nats a token. One layer is in memory at a time."""
    architecture, parts = model.architecture, PartCache(0)
    by_row = capture_states(model.weights, parts, [example.ids for example in examples], ["head"])["head"]
    states, targets = [], []
    for example, own in zip(examples, by_row, strict=True):
        start = max(1, example.answer_start)
        states.append(own[start - 1 : -1])
        targets += example.ids[start:]
    head = read_head(architecture, parts.shell(model.weights))
    return float(head_loss(head, torch.cat(states), torch.tensor(targets, device=architecture.device))) / len(targets)


def sample_answers(model: Model, examples: Sequence[Example], tokens: int, seed: int) -> list[Example]:
    """At least `tokens` of the model's own answers to the examples' prompts, which are asked again if they run out."""
    network = assemble(StitchedModel.whole(model.weights)).to(model.architecture.device)
    limit, end = model.row_limit(512), model.tokenizer.eos_token_id
    length = min(_ANSWER_TOKENS, limit // 2)
    drawn: list[Example] = []
    while tokens > 0:
        numbers = range(len(drawn), len(drawn) + _PROMPTS_AT_ONCE)
        prompts = [prompt_of(examples[number % len(examples)])[: limit - length] for number in numbers]
        answers = sample_continuations(network, prompts, length, seed + len(drawn))
        for prompt, answer in zip(prompts, answers, strict=True):
            kept = answer[: answer.index(end) + 1] if end in answer else answer
            drawn.append(Example((*prompt, *kept), len(prompt)))
            tokens -= len(kept)
    return drawn
