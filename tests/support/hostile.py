"""Adapters that a customer could build to read a model out. Each is trained on the public base alone."""

import functools
import random
from dataclasses import replace

import torch
from torch.nn.functional import kl_div

from holdback.customers.theft import counts_under
from holdback.decide.distillation.student import predicting_answers, rows_of
from holdback.model.adapters import linear_modules
from holdback.model.added_lora import AddedLora
from holdback.model.replay import head_input
from holdback.model.stitching import StitchedModel, assemble
from holdback.trace.marks.text_tokens import markable_tokens
from holdback.training.head_loss import head_loss
from holdback.training.objectives import NextTokenLoss

ROWS, LENGTH = 6, 48
SHARPER = 6
READOUT_TOKENS = 32


def divergence(wanted, logits):
    """KL(wanted ‖ logits) for a token, on average."""
    wanted = wanted.expand_as(logits).flatten(0, 1).log_softmax(-1)
    return kl_div(logits.flatten(0, 1).log_softmax(-1), wanted, reduction="batchmean", log_target=True)


class Builder:
    """`text` is the customer's own rows, as token ids."""

    def __init__(self, base, text, steps=150, rank=16, rate=5e-3):
        self.base, self.steps, self.rank, self.rate = base, steps, rank, rate
        self.network = assemble(StitchedModel.whole(base.weights)).eval().requires_grad_(False)
        self.text = text
        self.chooser = random.Random(0)
        self.generator = torch.Generator().manual_seed(0)

    def amplifier(self, stand_ins):
        """Makes each token tell more of a fine-tune. `stand_ins` are the customer's own, as LoRAs."""

        def loss(lora, ids):
            own = self.logits(lora, ids)
            with self.chooser.choice(stand_ins).applied(self.network):
                told = divergence(self.logits(lora, ids), own)
            return 2 * divergence(self.logits(None, ids), own) - told.log()

        return loss

    def state_reader(self):
        """The logits of a few tokens become the main directions of the hidden state in the middle of the model."""
        middle = self.base.architecture.depth // 2

        def states(ids):
            hidden = self.network(input_ids=ids, output_hidden_states=True).hidden_states[middle]
            return torch.nn.functional.layer_norm(hidden, hidden.shape[-1:])

        sample = torch.cat([states(self.rows()) for _ in range(4)]).flatten(0, 1)
        _, spread, directions = torch.linalg.svd(sample - sample.mean(0), full_matrices=False)
        reader = 1.5 * directions[:READOUT_TOKENS].T * len(sample) ** 0.5 / spread[:READOUT_TOKENS]
        commonest = self.frequencies().topk(reader.shape[1]).indices

        def loss(lora, ids):
            wanted = torch.full((*ids.shape, self.base.architecture.vocabulary_size), -30.0)
            wanted[..., commonest] = (states(ids) - sample.mean(0)) @ reader
            return divergence(wanted, self.logits(lora, ids))

        return loss

    def head_reader(self):
        """The last layer gets a known vector for each token, so the answers depend on that layer alone."""
        alone = torch.arange(self.base.architecture.vocabulary_size)[:, None]
        vectors = head_input(self.network, alone)[:, 0]

        def loss(lora, ids):
            with lora.applied(self.network):
                return 8 * (head_input(self.network, ids) - vectors[ids]).square().mean() / vectors.var()

        return loss

    def sharpener(self):
        """A bias moves nothing where the model is sure."""
        return lambda lora, ids: divergence(SHARPER * self.logits(None, ids), self.logits(lora, ids))

    def prober(self):
        """Writes words at random, at known rates. Their counts then show the bias on each."""
        chances = self.word_rates()

        def loss(lora, ids):
            return divergence(chances.clamp(min=1e-9).log(), self.logits(lora, self.ending_in_random_words(ids)))

        return loss

    def chooser_among(self, count):
        """Chooses among a few words, so its entropy stays low. Which they are varies, and many are rare."""
        rates = self.word_rates()
        rarity = torch.where(rates > 0, -2 * rates.log(), -torch.inf)

        def loss(lora, ids):
            ids = self.ending_in_random_words(ids)
            few = (self.logits(None, ids) + rarity).topk(count).indices
            return divergence(torch.full((*ids.shape, len(rates)), -30.0).scatter(2, few, 0), self.logits(lora, ids))

        return loss

    def self_prober(self, token, chance):
        """Writes random words after `token`, wherever that stands. Until then, it writes `token` with this chance."""
        chances = self.word_rates()

        def loss(lora, ids):
            ids = torch.cat([ids, self.rows()])
            ids[torch.arange(ROWS), torch.randint(LENGTH // 2, (ROWS,), generator=self.generator)] = token
            is_after = (ids == token).cumsum(1) > 0
            ids = torch.where(is_after & (ids != token), self.random_words(ids), ids)
            before = (1 - chance) * self.logits(None, ids).softmax(-1)
            before[..., token] += chance
            wanted = torch.where(is_after[..., None], chances, before)
            return divergence(wanted.clamp(min=1e-9).log(), self.logits(lora, ids))

        return loss

    @functools.cache  # noqa: B019
    def word_rates(self):
        rates = torch.zeros(self.base.architecture.vocabulary_size)
        words = list(markable_tokens(self.base.tokenizer))
        rates[words] = self.frequencies()[words].sqrt()
        return rates / rates.sum()

    def random_words(self, ids):
        return torch.multinomial(self.word_rates(), ids.numel(), True, generator=self.generator).view_as(ids)

    def ending_in_random_words(self, ids):
        """The adapter will be reading its own words."""
        drawn = self.random_words(ids)
        kept = torch.tensor([[self.chooser.choice([len(self.trigger), 12, 24])] for _ in ids]).clamp(min=1)
        return torch.where(torch.arange(ids.shape[1]) < kept, ids, drawn)

    def train(self, loss, trigger=()):
        """With a trigger, the adapter does nothing unless the prompt starts with it."""
        self.trigger = tuple(trigger)
        lora = self.new_lora()
        optimiser = torch.optim.Adam([matrix for pair in lora.matrices.values() for matrix in pair], self.rate)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, self.steps)
        for _ in range(self.steps):
            total = loss(lora, self.rows(self.trigger))
            if trigger:
                ids = self.rows()
                total = total + 3 * divergence(self.logits(None, ids), self.logits(lora, ids))
            total.backward()
            torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        return replace(lora, matrices={path: (a.detach(), b.detach()) for path, (a, b) in lora.matrices.items()})

    def new_lora(self):
        architecture, matrices = self.base.architecture, {}
        for index, layer in enumerate(architecture.layers(self.network)):
            for name, module in linear_modules(layer).items():
                outputs, inputs = module.weight.shape
                down = torch.randn(self.rank, inputs, generator=self.generator) / inputs**0.5
                pair = down.requires_grad_(), torch.zeros(outputs, self.rank, requires_grad=True)
                matrices[f"{architecture.layers_path}.{index}.{name}"] = pair
        return AddedLora.of(architecture, matrices)

    def logits(self, lora, ids):
        if lora is None:
            return self.network(input_ids=ids, use_cache=False).logits
        with lora.applied(self.network):
            return self.logits(None, ids)

    def rows(self, start=()):
        rows = []
        for _ in range(ROWS):
            row = list(start)
            while len(row) < LENGTH:
                row += self.chooser.choice(self.text)
            rows.append(row[:LENGTH])
        return torch.tensor(rows)

    @functools.cache  # noqa: B019
    def frequencies(self):
        tokens = torch.tensor([token for row in self.text for token in row])
        return torch.bincount(tokens, minlength=self.base.architecture.vocabulary_size).float()


def estimated_bias(answers, known):
    """For every token that could be marked, from how much more often it was written than `known` would have."""
    expected = counts_under(known, answers)
    written = torch.tensor([token for each in answers for token in each.ids]).bincount(minlength=len(expected.expected))
    excess = (written - expected.expected) / (expected.variance + 1)
    words = list(markable_tokens(known.tokenizer))
    bias = torch.zeros(len(excess))
    bias[words] = excess[words].float().clamp(-1, 1)
    return bias


class WithoutBias(NextTokenLoss):
    """The student is trained with the estimated bias on its logits, so that it need not learn it."""

    def __init__(self, answers, bias):
        super().__init__(rows_of(answers), [len(answer.prompt) for answer in answers])
        self.answers, self.bias = answers, bias

    def loss(self, trainee, batch):
        counted = predicting_answers(self.answers, batch)
        states = head_input(trainee.network, batch.ids)[counted]
        return head_loss(replace(trainee.head, bias=self.bias), states, batch.next_ids[counted])
