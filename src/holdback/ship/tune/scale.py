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
from holdback.model.states import capture_states
from holdback.model.stitching import PartCache
from holdback.training.head_loss import head_loss

SCALES = (1.0, 0.8, 0.6, 0.4, 0.2)
_SCORED_TOKENS = 2048


@dataclass(frozen=True)
class Scale:
    value: float
    losses: dict[float, float]
    """On the examples' answers, in nats a token, for each scale that was tried."""


def choose_scale(model: Model, lora: AddedLora, examples: Sequence[Example]) -> Scale:
    """Steps down from 1 for as long as the loss falls. `examples` are the customer's rows, or sampled text."""
    scored = first_tokens(examples)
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


def first_tokens(examples: Sequence[Example], tokens: int = _SCORED_TOKENS) -> list[Example]:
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
    states = []
    targets: list[int] = []
    for example, own in zip(examples, by_row, strict=True):
        start = max(1, example.answer_start)
        states.append(own[start - 1 : -1])
        targets += example.ids[start:]
    head = read_head(architecture, parts.shell(model.weights))
    total = head_loss(head, torch.cat(states), torch.tensor(targets, device=architecture.device))
    return float(total / len(targets))
