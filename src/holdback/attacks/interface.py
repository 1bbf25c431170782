"""What a copier is given, and what it does with that."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn

from holdback.model.architecture import Architecture
from holdback.model.internals import Network
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Weights
from holdback.training.objectives import Objective

_MOST_PASSES = 4


class PublicWeights:
    """The victim's weights as the public has them: asking for a private part is an error."""

    def __init__(self, victim: Weights, private: tuple[int, ...], *, has_shell: bool = True) -> None:
        self.__victim, self.private, self.has_shell = victim, private, has_shell

    @property
    def architecture(self) -> Architecture:
        return self.__victim.architecture

    def shell(self) -> Network:
        if not self.has_shell:
            raise PermissionError("The embedding and the head are private")
        return self.__victim.shell()

    def layer(self, index: int) -> nn.Module:
        if index in self.private:
            raise PermissionError(f"Layer {index} is private")
        return self.__victim.layer(index)

    def filled_from(self, other: Weights) -> StitchedModel:
        return (
            StitchedModel.whole(self).replacing(self.private, other) if self.has_shell else StitchedModel.whole(other)
        )


@dataclass(frozen=True)
class Given:
    """All that a copier gets. The last two are None unless it asks for them."""

    published: PublicWeights
    answers: Objective
    """Matching the victim's text or logits on the queries."""
    boundary: Objective | None
    """Matching what the private layers handed on."""
    relative: Weights | None


@dataclass(frozen=True)
class Approach:
    stitched: StitchedModel
    trained: tuple[int, ...] | None
    """The layers that train. None is the whole model."""
    objective: Objective
    first_rate: float
    """Where the search for a learning rate begins, for a model up to 512 wide."""
    reaches_head: bool = True

    @property
    def passes(self) -> int:
        """Queries are what is scarce, so a fit that stops short of the head repeats them, up to a baseline's cost."""
        if self.reaches_head or not self.trained:
            return 1
        return min(_MOST_PASSES, int(replace(self, trained=None)._flops_of_pass // self._flops_of_pass))

    @property
    def flops_per_token(self) -> float:
        return self.passes * self._flops_of_pass

    @property
    def _flops_of_pass(self) -> float:
        """Two per weight for each of the forward pass, the gradient of the input and the gradient of the weight."""
        architecture = self.stitched.shell.architecture
        own = zip(architecture.layer_parameters, self.stitched.layers, strict=True)
        sizes = [*(size if weights else 0 for size, weights in own), architecture.vocabulary_size * architecture.width]
        if self.trained is None:
            return 6.0 * sum(sizes)
        if not self.trained:
            return 0.0
        run = sizes if self.reaches_head else sizes[: max(self.trained) + 1]
        return 2.0 * (sum(run) + sum(run[min(self.trained) :]) + sum(sizes[index] for index in self.trained))


@dataclass(frozen=True)
class Copier:
    name: str
    given: str
    """What it has besides the published weights, for the report."""
    approach: Callable[[Given, int], Approach]
    """From what it is given and a seed."""
    sees_boundary: bool = False
    from_relative: bool = False
