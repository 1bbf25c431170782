"""Training the owner's own adapter to do what a customer's does, so that theirs never runs inside the owner's model.

Theirs runs on the public base alone, and writes answers to the prompts. At each of those tokens the new adapter learns
the owner's log-probabilities, plus the part of the customer's change to the base's that the fine-tune has not made.

So the customer reaches the owner's model only through their log-probabilities on this text. What their weights would do
after a trigger that is not in the prompts is never seen, and they cannot magnify what the fine-tune changes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from holdback.core.errors import InputError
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
from holdback.training.head_loss import head_loss
from holdback.training.objectives import Objective, RowStates, VocabularyLottery, VocabularySample, head_costs
from holdback.training.schedule import Step
from holdback.training.trainee import Trainee

_PASSES = 4


def retrain(
    shop: Workshop, theirs: AddedLora, prompts: Sequence[Ids], tokens: int, shared: Sequence[Example] = ()
) -> tuple[AddedLora, float]:
    """The new adapter and the scale, which is chosen on the `shared` rows, or else is 1."""
    tuned = shop.base_with(theirs)
    rows = [example.ids for example in shop.text_of(tuned, prompts, tokens)]
    if not rows:
        raise InputError("--tokens does not pay for one answer", "Raise it, or give shorter prompts.")
    models = (shop.owner, shop.base, tuned)
    teacher = _Teacher(_head_of(shop.owner), _head_of(shop.base))
    if shared:
        teacher = _with_best_scale(teacher, models, shared)

    stored = RowStates(shop.new_cache().path, rows)
    with shop.progress.bar("Reading what the adapter changes in the base", len(rows)) as advance:
        for block in stored.blocks:
            stored.write(block, _head_inputs(models, [rows[row] for row in block]))
            advance(len(block))
    loss = _Loss(rows, teacher, stored)
    is_sampled = head_costs(shop.owner.architecture, 1) and teacher.own.cap is None
    estimate = _vocabulary_sampler(loss) if is_sampled else None
    return shop.fit(shop.owner, loss, "Training your own adapter", passes=_PASSES, estimate=estimate), teacher.scale


@dataclass(frozen=True)
class _Teacher:
    own: Head
    public: Head
    scale: float = 1.0

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """`states` are those of `_head_inputs`.

        A plain sum would count twice what both have learnt, such as the form of an answer. So where both move a token
        the same way, the larger move counts. Where they move it opposite ways, the moves add.
        """
        heads = (self.own, self.public, self.public)
        own, base, tuned = (
            head.logits(some).log_softmax(-1) for head, some in zip(heads, states.chunk(3, 1), strict=True)
        )
        already_made = own.clamp(torch.minimum(base, tuned), torch.maximum(base, tuned))
        return own + self.scale * (tuned - already_made)


@dataclass(frozen=True)
class _Loss:
    """Match the teacher's whole distributions, after every token."""

    rows: Sequence[Row]
    teacher: _Teacher
    states: RowStates
    sample: VocabularySample | None = None

    def counted_tokens(self, row: int) -> int:
        return len(self.rows[row])

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        head, teacher = trainee.head, self.teacher
        if self.sample:
            head = self.sample.of(head)
            teacher = replace(teacher, own=self.sample.of(teacher.own), public=self.sample.of(teacher.public))
        stored = self.states.read(batch)
        states = head_input(trainee.network, batch.ids)[batch.real]
        return head_loss(head, states, lambda chunk: teacher.logits(stored[chunk]).softmax(-1))


def _head_of(model: Model) -> Head:
    return read_head(model.architecture, model.parts.shell(model.weights))


@torch.no_grad()
def _head_inputs(models: Sequence[Model], rows: Sequence[Row]) -> list[torch.Tensor]:
    """For each row, side by side: what the head gets in the owner's model, the base, and the base with theirs."""
    by_model = [capture_states(each.weights, each.parts, rows, ["head"])["head"] for each in models]
    return [torch.cat(states, 1) for states in zip(*by_model, strict=True)]


@torch.no_grad()
def _with_best_scale(teacher: _Teacher, models: Sequence[Model], examples: Sequence[Example]) -> _Teacher:
    scored = first_tokens(examples)
    losses = dict.fromkeys(SCALES, 0.0)
    for example, states in zip(scored, _head_inputs(models, [each.ids for each in scored]), strict=True):
        start, size = max(1, example.answer_start), teacher.own.chunk_tokens
        answer = torch.tensor(example.ids[start:], device=states.device)
        for some, wanted in zip(states[start - 1 : -1].split(size), answer.split(size), strict=True):
            for scale in SCALES:
                logits = replace(teacher, scale=scale).logits(some)
                losses[scale] += float(torch.nn.functional.cross_entropy(logits, wanted, reduction="sum"))
    return replace(teacher, scale=min(losses, key=losses.__getitem__))


def _vocabulary_sampler(loss: _Loss) -> Callable[[Step], Objective]:
    """Favours the tokens that the owner's model or the customer's finds likely. The owner's head stands in for both."""
    head = loss.teacher.own
    by_row = (loss.states.read(Batch.of(loss.rows, [row], head.weight.device)) for row in range(len(loss.rows)))
    lottery = VocabularyLottery(head, (some for states in by_row for some in states.chunk(3, 1)[::2]))
    return lambda step: replace(loss, sample=lottery.draw([token for row in sorted(step) for token in loss.rows[row]]))
