"""Training the owner's own adapter to do what a customer's does, so that theirs never runs inside the owner's model.

Theirs runs on the public base alone, and writes answers to the prompts. At each of those tokens the new adapter learns

    the owner's logits + scale × (the logits of the base with theirs − those of the base).

So the customer reaches the owner's model only through their logits on this text. What their weights would do after a
trigger that is not in the prompts is never seen, and they cannot single out what the fine-tune adds to the logits.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from holdback.core.cache import Cache
from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.customers.workshop import Workshop
from holdback.data import Example
from holdback.decide.distillation.answers import Ids
from holdback.model.added_lora import AddedLora
from holdback.model.batches import Row
from holdback.model.head import Head, read_head
from holdback.model.opening import Model
from holdback.model.states import capture_states
from holdback.ship.tune.scale import SCALES
from holdback.training.fidelity import is_same_head
from holdback.training.head_loss import head_loss
from holdback.training.objectives import DistillationLoss, RowStates, VocabularySampler, is_worth_sampling

_PASSES = 4
_SCORED_TOKENS = 2048


def retrain(
    shop: Workshop, theirs: AddedLora, prompts: Sequence[Ids], tokens: int, shared: Sequence[Example] = ()
) -> tuple[AddedLora, float]:
    """The new adapter and the scale, which is chosen on the `shared` rows, or else on the text."""
    tuned = shop.base_with(theirs)
    text = shop.text_of(tuned, prompts, tokens)
    if not text:
        raise InputError("--tokens does not pay for one answer", "Raise it, or give shorter prompts.")
    teacher = _Teacher(shop.owner, shop.base, tuned)
    scale = teacher.best_scale(shared or text)
    loss = teacher.loss_on(text, scale, shop.new_cache(), shop.progress)
    estimate = VocabularySampler(loss) if is_worth_sampling(shop.owner.architecture, loss) else None
    lora = shop.fit(shop.owner, loss, "Training your own adapter", passes=_PASSES, estimate=estimate)
    return lora, scale


class _Teacher:
    """The wanted logits are one head's output, so they can be kept as its input. A soft cap applies to their sum."""

    def __init__(self, owner: Model, base: Model, tuned: Model) -> None:
        self._models = (owner, base, tuned)
        own, public = (read_head(each.architecture, each.parts.shell(each.weights)) for each in (owner, base))
        self._shares_head = is_same_head(own, public)
        self._head: Head = own
        if not self._shares_head:
            self._head = replace(own, weight=torch.cat([own.weight, public.weight], 1).detach())

    @torch.no_grad()
    def best_scale(self, examples: Sequence[Example]) -> float:
        """What both the fine-tune and the adapter have learnt counts twice at a scale of 1."""
        scored = []
        targets: list[int] = []
        for example in examples:
            if len(targets) < _SCORED_TOKENS:
                scored.append(example)
                targets += example.ids[max(1, example.answer_start) :]
        states = self._states([example.ids for example in scored])
        wanted = torch.tensor(targets, device=self._head.weight.device)
        losses = {}
        for scale in SCALES:
            inputs = self._head_inputs(states, scale)
            of_answers = [own[max(1, each.answer_start) - 1 : -1] for own, each in zip(inputs, scored, strict=True)]
            losses[scale] = float(head_loss(self._head, torch.cat(of_answers), wanted))
        return min(losses, key=losses.__getitem__)

    def loss_on(self, text: Sequence[Example], scale: float, cache: Cache, progress: Progress) -> DistillationLoss:
        rows = [example.ids for example in text]
        stored = RowStates(cache.path, rows)
        with progress.bar("Reading what the adapter changes in the base", len(rows)) as advance:
            for block in stored.blocks:
                stored.write(block, self._head_inputs(self._states([rows[row] for row in block]), scale))
                advance(len(block))
        return DistillationLoss(rows, self._head, stored)

    def _states(self, rows: Sequence[Row]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each row, what the owner's head gets, and how the adapter changes what the base's gets."""
        by_model = [capture_states(each.weights, each.parts, rows, ["head"])["head"] for each in self._models]
        return [(own, tuned - base) for own, base, tuned in zip(*by_model, strict=True)]

    def _head_inputs(self, states: Sequence[tuple[torch.Tensor, torch.Tensor]], scale: float) -> list[torch.Tensor]:
        if self._shares_head:
            return [own + scale * change for own, change in states]
        return [torch.cat([own, scale * change], 1) for own, change in states]
