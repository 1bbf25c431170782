"""What every defence is, and the two plainest: private layers, and noise on what they hand on."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from holdback.core.plugins import Registry
from holdback.core.words import runs_of
from holdback.defences.records import TraceRecord
from holdback.model.architecture import Architecture
from holdback.model.batches import Row
from holdback.model.internals import Network
from holdback.model.opening import Model
from holdback.model.states import capture_states
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Weights


class PublicWeights:
    """A model's weights as the public has them: asking for a private part is an error."""

    def __init__(self, victim: Weights, private: tuple[int, ...], *, has_shell: bool = True) -> None:
        self.__victim = victim
        self.private = private
        self.has_shell = has_shell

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

    def filled_from(self, other: Weights | None) -> StitchedModel:
        """With `other`'s parts for the private ones. None leaves the private layers out."""
        if self.has_shell or other is None:
            return StitchedModel.whole(self).replacing(self.private, other)
        return StitchedModel.whole(other)


@dataclass(eq=False)
class Defence:
    """Every defence keeps some layers private. A subclass overrides the hooks that it needs."""

    name: ClassVar[str]
    description: ClassVar[str] = ""
    """For the report, after "The defence NAME"."""
    revision: ClassVar[int] = 1
    """Raise it with each change of behaviour, so that a run folder's older work is refused."""
    default_strength: ClassVar[float | None] = None
    """None if `--strength` does not apply."""
    needs_customer: ClassVar[bool] = False
    keeps_outputs: ClassVar[bool] = False
    """Whether customers get the victim's own logits, up to rounding, so that those can stand in."""

    private: tuple[int, ...]
    strength: float | None = None
    seed: int = 0
    customer: str | None = None
    has_shell: bool = True
    """Whether the embedding and the head are published."""

    def __post_init__(self) -> None:
        self.strength = self.strength or self.default_strength

    def prepare(self, victim: Model, rows: Sequence[Row]) -> None:
        """Called once before the other hooks, with text like the customers' that no attack is scored on."""

    def deployed(self, victim: Weights) -> Weights:
        """The whole model as it is shipped, private layers included."""
        return victim

    def public(self, victim: Weights) -> PublicWeights:
        """`verify` attacks this, and `split` writes it."""
        return PublicWeights(self.deployed(victim), self.private, has_shell=self.has_shell)

    def exposed(self) -> tuple[int, ...]:
        """The layers whose output a customer of a split sees."""
        return tuple(run[-1] for run in runs_of(self.private)) if self.has_shell else ()

    def perturb(self, layer: int, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """What is handed on for an exposed layer's [rows, tokens, width] states. The customer's logits follow it."""
        return states

    def examine(self, surrogate: StitchedModel) -> Sequence[TraceRecord]:
        """Whether a finished copy can be traced. The records go into its attack's result."""
        return ()

    def secret_digest(self) -> str | None:
        """Stands for whatever else the defence depends on, such as a key, in a run folder's identity."""
        return None

    def hand_on(self, layer: int, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self.perturb(layer, states, ids) if layer in self.exposed() else states


DEFENCES: Registry[Defence] = Registry("holdback.defences", "defence", "--defence")


@DEFENCES.register
class PrivateLayers(Defence):
    name = "private"
    description = "keeps the private layers back, and publishes the rest as it is"
    keeps_outputs = True


@DEFENCES.register
class NoisyBoundary(Defence):
    name = "noise"
    description = "adds Gaussian noise to the boundary; its strength is the noise's norm over the median state's"
    default_strength = 0.1

    def prepare(self, victim: Model, rows: Sequence[Row]) -> None:
        states = capture_states(victim.weights, victim.parts, rows, self.exposed()) if self.exposed() else {}
        self._norms = {layer: float(torch.cat(each).float().norm(dim=-1).median()) for layer, each in states.items()}

    def perturb(self, layer: int, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        # Drawn from the query, so that a resumed run gets the same answers.
        seed = zlib.crc32(f"{self.seed} {layer} {ids.tolist()}".encode())
        noise = torch.randn(states.shape, generator=torch.Generator().manual_seed(seed)).to(states)
        return states + noise * ((self.strength or 0) * self._norms[layer] / math.sqrt(states.shape[-1]))
