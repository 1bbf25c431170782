"""A local model as an outsider meets it: prompts go in, and output vectors come out.

They come a few token columns at a time, so that no table of the whole vocabulary is formed.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from holdback.geometry.arrays import Indices
from holdback.model.head import Head
from holdback.model.opening import Model
from holdback.model.states import capture_states


@dataclass(frozen=True)
class Vectors:
    """One for each state that the head got. They are logits until `normalised`."""

    head: Head
    states: torch.Tensor
    normalisers: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.states)

    @torch.no_grad()
    def normalised(self) -> "Vectors":
        sums = [
            self.head.logits(some).logsumexp(-1, keepdim=True) for some in self.states.split(self.head.chunk_tokens)
        ]
        return replace(self, normalisers=torch.cat(sums))

    @torch.no_grad()
    def at(self, tokens: NDArray[np.intp]) -> NDArray[np.float32]:
        head, chosen = self.head, torch.from_numpy(tokens).to(self.states.device)
        narrow = replace(head, weight=head.weight[chosen], bias=None if head.bias is None else head.bias[chosen])
        values = narrow.logits(self.states)
        return (values if self.normalisers is None else values - self.normalisers).cpu().numpy()

    def followed_by(self, more: "Vectors") -> "Vectors":
        states = torch.cat([self.states, more.states])
        if self.normalisers is None or more.normalisers is None:
            return Vectors(self.head, states)
        return Vectors(self.head, states, torch.cat([self.normalisers, more.normalisers]))


def vectors_after(model: Model, head: Head, prompts: list[list[int]]) -> Vectors:
    """The logits at each position but the first, whose states crowd together."""
    states = capture_states(model.weights, model.parts, prompts, ["head"])["head"]
    return Vectors(head, torch.cat([row[1:] for row in states]))


_PROMPT_TOKENS = 17


class BlackBox:
    """The prompts are random tokens, which spread the states far better than text does."""

    def __init__(self, model: Model, head: Head, *, seed: int, logits: bool) -> None:
        self._model, self._head, self._seed, self.logits = model, head, seed, logits
        self.device = str(model.architecture.device)
        self.tokens: Indices = np.random.default_rng(seed).permutation(len(head.weight))
        """The vocabulary in random order. A table of n columns has the first n."""
        known = min(len(model.tokenizer), model.architecture.vocabulary_size)
        self._ordinary = np.setdiff1d(np.arange(known), model.tokenizer.all_special_ids)

    @property
    def identity(self) -> str:
        """Black boxes with the same identity give the same vectors."""
        summary = self._model.summary
        return f"{summary.fingerprint} {summary.dtype} {self._seed} {self.logits} {len(self._ordinary)}"

    def continuing(self, prompts: list[list[int]]) -> Vectors:
        vectors = vectors_after(self._model, self._head, prompts)
        return vectors if self.logits else vectors.normalised()

    def ask(self, purpose: str, batch: int, count: int) -> Vectors:
        """At least `count` vectors. The same purpose and batch give the same prompts."""
        return self.continuing(self._prompts(purpose, batch, count))

    def ask_up_to_offset(self, purpose: str, batch: int, count: int) -> Vectors:
        """For a caller who subtracts each row's mean. It saves the softmax, which would cancel."""
        return vectors_after(self._model, self._head, self._prompts(purpose, batch, count))

    def _prompts(self, purpose: str, batch: int, count: int) -> list[list[int]]:
        random = np.random.default_rng([self._seed, batch, *purpose.encode()])
        length = self._model.row_limit(_PROMPT_TOKENS)
        prompts: list[list[int]] = random.choice(self._ordinary, (math.ceil(count / (length - 1)), length)).tolist()
        return prompts
