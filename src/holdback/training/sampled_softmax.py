"""Distillation over a sample of the vocabulary, for a model whose head is most of its arithmetic.

Teacher and student are normalised over the same tokens, each weighted by the inverse of its chance to be drawn. So the
loss is still least where the two agree, and the sampling's noise falls with their difference.
"""

import zlib
from dataclasses import replace

import torch

from holdback.model.architecture import Architecture
from holdback.model.batches import Batch
from holdback.training.objectives import DistillationLoss, VocabularySample
from holdback.training.schedule import Step

_DRAWN_SHARE = 1 / 10
_EVEN_SHARE = 1 / 3
"""Of the draws, those spread evenly, which find the tokens that only the student likes."""
_MIN_VOCABULARY = 16_384
_SURVEYED_TOKENS = 1024


def is_worth_sampling(architecture: Architecture, loss: DistillationLoss) -> bool:
    size = architecture.vocabulary_size
    is_large = size >= _MIN_VOCABULARY and size * architecture.width > sum(architecture.layer_parameters)
    # A correction cannot be added beneath a soft cap.
    return is_large and loss.teacher_head.cap is None


class VocabularySampler:
    """A step's sample holds the tokens of its own rows, and others by how likely the teacher usually finds them."""

    @torch.no_grad()
    def __init__(self, loss: DistillationLoss) -> None:
        self._loss, head = loss, loss.teacher_head
        usual, tokens = torch.zeros(len(head.weight)), 0
        for row in range(len(loss.rows)):
            states = loss.head_inputs.read(Batch.of(loss.rows, [row], head.weight.device))
            for some in states[: _SURVEYED_TOKENS // 8].split(head.chunk_tokens):
                usual, tokens = usual + head.logits(some).softmax(-1).sum(0).cpu(), tokens + len(some)
            if tokens >= _SURVEYED_TOKENS:
                break
        weights = usual.sqrt()
        self._chances = _DRAWN_SHARE * (_EVEN_SHARE + (1 - _EVEN_SHARE) * weights / weights.mean())

    def __call__(self, step: Step) -> DistillationLoss:
        """It depends on the step's rows alone, so resuming, micro-batches and processes do not change it."""
        own = [token for row in sorted(step) for token in self._loss.rows[row]]
        generator = torch.Generator().manual_seed(zlib.crc32(str(own).encode()))
        chances = self._chances.clamp(max=1).index_fill_(0, torch.tensor(own), 1)
        ids = (torch.rand(len(chances), generator=generator) < chances).nonzero()[:, 0]
        device = self._loss.teacher_head.weight.device
        return replace(self._loss, sample=VocabularySample(ids.to(device), -chances[ids].log().to(device)))
