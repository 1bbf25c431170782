"""A model's output vectors, a few token columns at a time, so that no table of the whole vocabulary is formed."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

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
