"""What training lowers: a loss on text, or on a teacher's outputs or hidden states, which are kept on disk."""

import bisect
import itertools
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from holdback.core.tensor_files import open_tensors, write_tensors
from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.batches import Batch, Row
from holdback.model.head import Head
from holdback.training.head_loss import Targets, Teacher, head_loss
from holdback.training.schedule import Step
from holdback.training.trainee import Trainee

_BLOCK_TOKENS = 16_384


class RowStates:
    """Rows are stored in blocks, one file each, so filling the folder can stop and go on."""

    def __init__(self, folder: Path, rows: Sequence[Row]) -> None:
        self._folder = folder
        self._offsets = [0, *itertools.accumulate(map(len, rows))]
        by_block = itertools.groupby(range(len(rows)), lambda row: self._offsets[row] // _BLOCK_TOKENS)
        self._starts = [next(group) for _, group in by_block]
        self.blocks = [range(*ends) for ends in itertools.pairwise([*self._starts, len(rows)])]

    def has(self, block: range) -> bool:
        return self._path(block.start).exists()

    def write(self, block: range, states: Sequence[torch.Tensor]) -> None:
        """`states` holds [tokens, width] for each row of the block."""
        write_tensors(self._path(block.start), {"states": torch.cat(list(states))})

    def read(self, batch: Batch) -> torch.Tensor:
        """[tokens, width], in the order of `hidden[batch.real]`."""
        return torch.cat([self._row(row) for row in batch.rows]).to(batch.ids.device)

    def read_padded(self, batch: Batch) -> torch.Tensor:
        """[rows, tokens, width], with zeros for padding."""
        real = self.read(batch)
        return real.new_zeros(*batch.ids.shape, *real.shape[1:]).index_put_((batch.real,), real)

    def _row(self, row: int) -> torch.Tensor:
        first = self._starts[bisect.bisect_right(self._starts, row) - 1]
        start, stop = (self._offsets[edge] - self._offsets[first] for edge in (row, row + 1))
        with open_tensors(self._path(first)) as file:
            states: torch.Tensor = file.get_slice("states")[start:stop]
        return states

    def _path(self, first_row: int) -> Path:
        return self._folder / f"rows-from-{first_row}.safetensors"


class Objective(Protocol):
    @property
    def rows(self) -> Sequence[Row]: ...

    def counted_tokens(self, row: int) -> int:
        """How many terms this row adds to the loss."""

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        """The sum of the batch's terms. It is called inside `trainee.run`."""


@dataclass(frozen=True)
class NextTokenLoss:
    """Predict each row's tokens from its answer's start on. The head runs on those alone."""

    rows: Sequence[Row]
    answer_starts: Sequence[int]

    def counted_tokens(self, row: int) -> int:
        return max(0, len(self.rows[row]) - max(1, self.answer_starts[row]))

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        device = batch.ids.device
        starts = torch.tensor([[self.answer_starts[row]] for row in batch.rows], device=device)
        counted = batch.scored & (torch.arange(batch.ids.shape[1], device=device) >= starts - 1)
        return _through_head(trainee, trainee.head, batch, counted, batch.next_ids[counted])


@dataclass(frozen=True)
class VocabularySample:
    ids: torch.Tensor
    log_weights: torch.Tensor

    def of(self, head: Head) -> Head:
        bias = (self.log_weights / head.scale).to(head.weight.dtype)
        bias = bias if head.bias is None else bias + head.bias[self.ids]
        return replace(head, weight=head.weight.index_select(0, self.ids), bias=bias)


@dataclass(frozen=True)
class DistillationLoss:
    """Match a teacher's whole next-token distributions, after every token."""

    rows: Sequence[Row]
    teacher_head: Head
    head_inputs: RowStates
    """What the teacher's head gets, which gives its logits back in a fraction of the space."""
    sample: VocabularySample | None = None

    def counted_tokens(self, row: int) -> int:
        return len(self.rows[row])

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        own, teacher = (self.sample.of(head) if self.sample else head for head in (trainee.head, self.teacher_head))
        return _through_head(trainee, own, batch, batch.real, Teacher(teacher, self.head_inputs.read(batch)))


@dataclass(frozen=True)
class FromCachedStates:
    """Another objective, with the frozen layers up to `layer` not run: that layer's output is read instead.

    It does not suit a model whose later layers borrow the keys and values of those.
    """

    objective: Objective
    layer: int
    states: RowStates

    @property
    def rows(self) -> Sequence[Row]:
        return self.objective.rows

    def counted_tokens(self, row: int) -> int:
        return self.objective.counted_tokens(row)

    def loss(self, trainee: Trainee, batch: Batch) -> torch.Tensor:
        architecture = trainee.architecture
        layers = list(architecture.layers(trainee.network))

        def run_layer(index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
            if index > self.layer:
                return layers[index](hidden, *call[0], **call[1])
            if index == self.layer:
                hidden = self.states.read_padded(batch).to(hidden.dtype)
            return replay.as_layer_output(architecture, hidden)

        with replay.with_proxies(architecture, trainee.network, run_layer):
            return self.objective.loss(trainee, batch)


def _through_head(trainee: Trainee, head: Head, batch: Batch, counted: torch.Tensor, targets: Targets) -> torch.Tensor:
    states = replay.head_input(trainee.network, batch.ids)[counted]
    return head_loss(head, states, targets, bfloat16=trainee.hardware.bfloat16_head)


_DRAWN_SHARE = 1 / 10
_EVEN_SHARE = 1 / 3
"""Of the draws, those spread evenly, which find the tokens that only the student likes."""
_MIN_VOCABULARY = 16_384
_SURVEYED_TOKENS = 1024


def is_worth_sampling(architecture: Architecture, loss: DistillationLoss) -> bool:
    return head_costs(architecture, 1) and loss.teacher_head.cap is None


def head_costs(architecture: Architecture, share_of_layers: float) -> bool:
    """Whether the vocabulary is large, and the head has more weights than this share of the layers'."""
    size = architecture.vocabulary_size
    return size >= _MIN_VOCABULARY and size * architecture.width > share_of_layers * sum(architecture.layer_parameters)


class VocabularyLottery:
    """Draws tokens by how likely a model usually finds them. It does not suit a head with a soft cap."""

    @torch.no_grad()
    def __init__(self, head: Head, states_by_row: Iterable[torch.Tensor], tokens: int = _SURVEYED_TOKENS) -> None:
        """The survey reads the start of each row, until it has `tokens`."""
        usual = torch.zeros(len(head.weight))
        for states in states_by_row:
            for some in states[: _SURVEYED_TOKENS // 8].split(head.chunk_tokens):
                usual = usual + head.logits(some).softmax(-1).sum(0).cpu()
                tokens -= len(some)
            if tokens <= 0:
                break
        weights = usual.sqrt()
        self._chances = _DRAWN_SHARE * (_EVEN_SHARE + (1 - _EVEN_SHARE) * weights / weights.mean())
        self._device = head.weight.device

    def draw(self, certain: list[int]) -> VocabularySample:
        """It holds these tokens and depends on them alone, so resuming and micro-batches do not change it."""
        generator = torch.Generator().manual_seed(zlib.crc32(str(certain).encode()))
        chances = self._chances.clamp(max=1).index_fill_(0, torch.tensor(certain), 1)
        ids = (torch.rand(len(chances), generator=generator) < chances).nonzero()[:, 0]
        return VocabularySample(ids.to(self._device), -chances[ids].log().to(self._device))


class VocabularySampler:
    """A step's sample holds the tokens of its own rows, and others by how likely the teacher usually finds them.

    Teacher and student are normalised over the same tokens, each weighted by the inverse of its chance to be drawn. So
    the loss is still least where the two agree, and the sampling's noise falls with their difference.
    """

    def __init__(self, loss: DistillationLoss) -> None:
        self._loss = loss
        device = loss.teacher_head.weight.device
        states = (loss.head_inputs.read(Batch.of(loss.rows, [row], device)) for row in range(len(loss.rows)))
        self._lottery = VocabularyLottery(loss.teacher_head, states)

    def __call__(self, step: Step) -> DistillationLoss:
        own = [token for row in sorted(step) for token in self._loss.rows[row]]
        return replace(self._loss, sample=self._lottery.draw(own))
