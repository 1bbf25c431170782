"""The public model that a thief starts from, and what it learns from the answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from holdback.decide.distillation.answers import Answer
from holdback.model import replay
from holdback.model.base_models import BaseModel
from holdback.model.batches import Batch, Row
from holdback.model.decoding import end_tokens
from holdback.model.opening import Model, open_model
from holdback.model.weights import Weights
from holdback.training.objectives import NextTokenLoss, Objective, VocabularyLottery, VocabularySample, head_costs
from holdback.training.schedule import Step
from holdback.training.trainee import Trainee

_SURVEYED_TOKENS = 100
_MOST_CERTAIN = 2000
"""Of the tokens in other rows. Those with the lowest ids are taken, which in most tokenizers are the commonest."""


@dataclass(frozen=True, kw_only=True)
class Student:
    model: Model
    weights: Weights
    """The model's own, or for a base with another vocabulary, those rearranged for the victim's."""
    is_public: bool
    is_base: bool
    same_tokenizer: bool

    @classmethod
    def of_base(cls, base: BaseModel) -> "Student":
        return cls(model=base.model, weights=base.weights, is_public=base.is_public, is_base=True, same_tokenizer=True)

    @classmethod
    def named(cls, name: str, victim: Model) -> "Student":
        """Any language model. By naming it, the owner says that it is public."""
        model = open_model(name, replace(victim.options, tokenizer=None, fallback_base=None), parts=victim.parts)
        same_size = model.architecture.vocabulary_size == victim.architecture.vocabulary_size
        same_tokenizer = same_size and _ordinary_tokens(model, victim) == _ordinary_tokens(victim, model)
        return cls(model=model, weights=model.weights, is_public=True, is_base=False, same_tokenizer=same_tokenizer)

    def reading(self, answers: Sequence[Answer], victim: Model) -> list[Answer]:
        """The answers in this student's tokens, with the start of a prompt cut where its context is too short."""
        if not self.same_tokenizer:
            answers = [self._translated(answer, victim) for answer in answers]
        context = self.weights.architecture.context_length
        if context is None:
            return list(answers)
        answers = [answer.cut_to(context - 1) for answer in answers]
        return [replace(answer, prompt=answer.prompt[len(answer.ids) - context :]) for answer in answers]

    def readable_part(self, answer: Answer, victim: Model) -> Answer:
        """As much of an answer, in the victim's tokens, as `reading` keeps whole."""
        context = self.weights.architecture.context_length
        while context and len(answer.ids) > 1 and len(self._translated(answer, victim).ids) >= context:
            answer = answer.cut_to(len(answer.ids) * 3 // 4)
        return answer

    def _translated(self, answer: Answer, victim: Model) -> Answer:
        """By way of its text. The log-probabilities are of the victim's tokens, and are lost."""
        tokenizer = self.model.tokenizer
        prompt = victim.tokenizer.decode(answer.prompt, skip_special_tokens=True)
        # Decoded alone, an answer could lose its leading space.
        whole = victim.tokenizer.decode([*answer.prompt, *answer.ids], skip_special_tokens=True)
        ids = tokenizer.encode(whole[len(prompt) :], add_special_tokens=False, verbose=False)
        if answer.ids[-1] in end_tokens(victim) and tokenizer.eos_token_id is not None:
            ids.append(tokenizer.eos_token_id)
        prompt_ids = tokenizer.encode(prompt, verbose=False) or [tokenizer.bos_token_id or tokenizer.eos_token_id or 0]
        self.model.check_rows([prompt_ids + ids])
        return Answer(tuple(prompt_ids), tuple(ids))


def _ordinary_tokens(model: Model, other: Model) -> dict[str, int]:
    """Tuned models often rename reserved tokens, so those that either model has added are left out."""
    added = {*model.tokenizer.added_tokens_decoder, *other.tokenizer.added_tokens_decoder}
    return {token: number for token, number in model.tokenizer.get_vocab().items() if number not in added}


def rows_of(answers: Sequence[Answer]) -> list[Row]:
    return [answer.prompt + answer.ids for answer in answers]


def predicting_answers(answers: Sequence[Answer], batch: Batch) -> torch.Tensor:
    """True at each position of the batch whose next token is part of an answer."""
    device = batch.ids.device
    prompt_lengths = torch.tensor([[len(answers[row].prompt)] for row in batch.rows], device=device)
    return batch.scored & (torch.arange(batch.ids.shape[1], device=device) >= prompt_lengths - 1)


def objective_for(answers: Sequence[Answer]) -> Objective:
    if all(answer.top_ids for answer in answers):
        return TopLogprobLoss(rows_of(answers), answers)
    return NextTokenLoss(rows_of(answers), [len(answer.prompt) for answer in answers])


def cheaper_objective(trainee: Trainee, answers: Sequence[Answer]) -> Callable[[Step], Objective] | None:
    """For each step, the loss over about a tenth of the vocabulary. None where that would save little."""
    if not head_costs(trainee.architecture, 1 / 2) or trainee.head.cap is not None:
        return None
    rows = rows_of(answers)
    if not all(answer.top_ids for answer in answers):
        answers = [replace(answer, top_ids=(), top_logprobs=()) for answer in answers]

    @torch.no_grad()
    def survey() -> VocabularyLottery:
        batches = (Batch.of(rows, [row], trainee.hardware.world.device) for row in range(len(rows)))
        states = (replay.head_input(trainee.network, each.ids)[predicting_answers(answers, each)] for each in batches)
        return VocabularyLottery(trainee.head, states, _SURVEYED_TOKENS)

    lottery = trainee.run(survey)
    # A token that any answer makes likelier may come to be overrated in all of them, so none is left to chance.
    seen = {token for answer in answers for ids in (answer.ids, *answer.top_ids) for token in ids}
    commonest = sorted(seen)[:_MOST_CERTAIN]

    def for_step(step: Step) -> Objective:
        own = [token for row in sorted(step) for ids in (rows[row], *answers[row].top_ids) for token in ids]
        return TopLogprobLoss(rows, answers, lottery.draw(own + commonest))

    return for_step


@dataclass(frozen=True)
class TopLogprobLoss:
    """Cross-entropy with the victim's whole distribution, estimated from its top log-probabilities and one sample.

    The top tokens, and all others taken together as "the rest", are matched exactly. A sampled token that lies in the
    rest teaches the distribution within it. So the estimate has no bias, and far less noise than the text alone.
    """

    rows: Sequence[Row]
    answers: Sequence[Answer]
    sample: VocabularySample | None = None

    def counted_tokens(self, row: int) -> int:
        return len(self.answers[row].ids)

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        device = batch.ids.device
        answers = [self.answers[row] for row in batch.rows]
        counted = predicting_answers(self.answers, batch)
        sampled = batch.next_ids[counted][:, None]
        # With no top tokens these are [tokens, 0], and the loss is that on the text alone.
        top_ids = torch.tensor([ids for each in answers for ids in each.top_ids or [()] * len(each.ids)])
        wanted = torch.tensor([values for each in answers for values in each.top_logprobs or [()] * len(each.ids)])
        top_ids = top_ids.to(device, torch.long)
        wanted = wanted.to(device).exp()
        wanted_rest = (1 - wanted.sum(1)).clamp(min=0)
        is_in_rest = (top_ids != sampled).all(1)

        head = trainee.head
        if self.sample:
            head = self.sample.of(head)
            top_ids = torch.searchsorted(self.sample.ids, top_ids)
            sampled = torch.searchsorted(self.sample.ids, sampled)
        logits = head.logits(replay.head_input(trainee.network, batch.ids)[counted])
        known = logits.gather(1, torch.cat([top_ids, sampled], 1))
        of_top, of_sampled = known[:, :-1], known[:, -1]
        of_rest = logits.scatter(1, top_ids, torch.finfo(logits.dtype).min).logsumexp(1)
        of_all = torch.logaddexp(of_top.logsumexp(1), of_rest)

        among_groups = (wanted * (of_all[:, None] - of_top)).sum(1) + wanted_rest * (of_all - of_rest)
        within_rest = torch.where(is_in_rest, of_rest - of_sampled, 0)
        return (among_groups + within_rest).sum()
