"""Training the owner's own adapter to do what a customer's does, so that theirs never runs inside the owner's model.

Theirs runs on the public base alone, and writes answers to the prompts. At each of those tokens the new adapter learns
the owner's chances, with the change that the customer's makes to the base's.

So the customer reaches the owner's model only through their log-probabilities on this text, within the bound of
`target.py`, and they cannot magnify what the fine-tune changes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from holdback.core.errors import InputError
from holdback.customers.target import Target
from holdback.customers.workshop import Workshop
from holdback.data import Example
from holdback.decide.distillation.answers import Ids
from holdback.model.added_lora import AddedLora
from holdback.model.batches import Batch, Row
from holdback.model.head import Head, read_head
from holdback.model.opening import Model
from holdback.model.replay import head_input
from holdback.model.states import capture_states
from holdback.ship.tune.scale import SCALES, first_tokens
from holdback.trace.marks.text_run import FEWEST_TOKENS
from holdback.trace.marks.text_tokens import markable_tokens
from holdback.training.head_loss import head_loss
from holdback.training.objectives import Objective, RowStates, VocabularyLottery, VocabularySample, head_costs
from holdback.training.schedule import Step
from holdback.training.trainee import Trainee

_PASSES = 4
_LEAST_CHANCE = 1e-30


def retrain(
    shop: Workshop, theirs: AddedLora, prompts: Sequence[Ids], tokens: int, shared: Sequence[Example] = ()
) -> tuple[AddedLora, float]:
    """The new adapter and the scale, which is chosen on the `shared` rows, or else is 1."""
    loss = loss_for(shop, theirs, prompts, tokens, shared)
    is_sampled = head_costs(shop.owner.architecture, 1) and loss.target.own.cap is None
    estimate = _vocabulary_sampler(loss) if is_sampled else None
    lora = shop.fit(shop.owner, loss, "Training your own adapter", passes=_PASSES, estimate=estimate)
    return lora, loss.target.scale


@dataclass(frozen=True)
class TargetLoss:
    """Match the target's whole distributions, after every token."""

    rows: Sequence[Row]
    target: Target
    states: RowStates
    sample: VocabularySample | None = None

    def counted_tokens(self, row: int) -> int:
        return len(self.rows[row])

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        head, target = trainee.head, self.target
        if self.sample:
            head, target = self.sample.of(head), target.over(self.sample)
        stored = self.states.read(batch)
        states = head_input(trainee.network, batch.ids)[batch.real]
        return head_loss(head, states, lambda chunk: target.chances(stored[chunk]))


@torch.no_grad()
def loss_for(
    shop: Workshop, theirs: AddedLora, prompts: Sequence[Ids], tokens: int, shared: Sequence[Example] = ()
) -> TargetLoss:
    """On `tokens` of the answers that the base gives with their adapter."""
    tuned = shop.base_with(theirs)
    rows = [example.ids for example in shop.text_of(tuned, prompts, tokens)]
    if not rows:
        raise InputError("--tokens does not pay for one answer", "Raise it, or give shorter prompts.")
    models = (shop.owner, shop.base, tuned)
    own = _head_of(shop.owner)
    words = _words_of(shop.owner, own)
    target = Target(own, _head_of(shop.base), words, bounded=words)
    if shared:
        target = _with_best_scale(target, models, shared)

    stored = RowStates(shop.new_cache().path, rows)
    excess = torch.zeros(len(words), device=words.device)
    with shop.progress.bar("Reading what the adapter changes in the base", len(rows)) as advance:
        for block in stored.blocks:
            by_row = _head_inputs(models, [rows[row] for row in block])
            stored.write(block, by_row)
            for states in torch.cat(by_row).split(own.chunk_tokens):
                excess += target.excess(states)
            advance(len(block))
    return TargetLoss(rows, target.with_free_words(excess), stored)


def _head_of(model: Model) -> Head:
    return read_head(model.architecture, model.parts.shell(model.weights))


def _words_of(model: Model, head: Head) -> torch.Tensor:
    """All that any text mark could bias, since the owner may make another. None if the model cannot carry one."""
    markable = [token for token in markable_tokens(model.tokenizer) if token < len(head.weight)]
    words = torch.zeros(len(head.weight), dtype=torch.bool, device=head.weight.device)
    if len(markable) >= FEWEST_TOKENS:
        words[markable] = True
    return words


@torch.no_grad()
def _head_inputs(models: Sequence[Model], rows: Sequence[Row]) -> list[torch.Tensor]:
    """For each row, side by side: what the head gets in the owner's model, the base, and the base with theirs."""
    by_model = [capture_states(each.weights, each.parts, rows, ["head"])["head"] for each in models]
    return [torch.cat(states, 1) for states in zip(*by_model, strict=True)]


@torch.no_grad()
def _with_best_scale(target: Target, models: Sequence[Model], examples: Sequence[Example]) -> Target:
    scored = first_tokens(examples)
    losses = dict.fromkeys(SCALES, 0.0)
    for example, states in zip(scored, _head_inputs(models, [each.ids for each in scored]), strict=True):
        start, size = max(1, example.answer_start), target.own.chunk_tokens
        answer = torch.tensor(example.ids[start:], device=states.device)
        for some, wanted in zip(states[start - 1 : -1].split(size), answer.split(size), strict=True):
            # The chances are linear in the scale.
            without, whole = (replace(target, scale=end).asked(some).gather(1, wanted[:, None]) for end in (0.0, 1.0))
            for scale in SCALES:
                losses[scale] -= float(torch.lerp(without, whole, scale).clamp(min=_LEAST_CHANCE).log().sum())
    return replace(target, scale=min(losses, key=losses.__getitem__))


def _vocabulary_sampler(loss: TargetLoss) -> Callable[[Step], Objective]:
    """Favours the tokens that the owner's model or the customer's finds likely. The owner's head stands in for both."""
    head = loss.target.own
    by_row = (loss.states.read(Batch.of(loss.rows, [row], head.weight.device)) for row in range(len(loss.rows)))
    lottery = VocabularyLottery(head, (some for states in by_row for some in states.chunk(3, 1)[::2]))
    return lambda step: replace(loss, sample=lottery.draw([token for row in sorted(step) for token in loss.rows[row]]))
