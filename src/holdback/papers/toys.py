"""The geometry paper's two toy models, and four ways to change the second that no output shows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from holdback.core.stats import Floats

VOCABULARY, WIDTH, CONTENT, NEURONS = 2000, 64, 8, 32


def rms_normalised(states: Floats) -> Floats:
    normalised: Floats = states / np.sqrt(np.mean(np.square(states), axis=-1, keepdims=True))
    return normalised


def _weights(random: np.random.Generator, outputs: int, inputs: int) -> Floats:
    return random.standard_normal((outputs, inputs)) / math.sqrt(inputs)


@dataclass(frozen=True)
class OneLayer:
    """RMSNorm, then the head. The logits have unit variance."""

    head: Floats

    @classmethod
    def draw(cls, random: np.random.Generator, width: int = WIDTH, vocabulary: int = VOCABULARY) -> "OneLayer":
        return cls(_weights(random, vocabulary, width))

    def inputs(self, random: np.random.Generator, count: int) -> Floats:
        return random.standard_normal((count, self.head.shape[1]))

    def logits(self, inputs: Floats) -> Floats:
        return rms_normalised(inputs) @ self.head.T


@dataclass(frozen=True)
class TwoLayers:
    """A few dimensions of content, embedded and put through a residual tanh block before the norm and the head."""

    embedding: Floats
    first: Floats
    second: Floats
    head: Floats

    @classmethod
    def draw(cls, random: np.random.Generator) -> "TwoLayers":
        shapes = (WIDTH, CONTENT), (NEURONS, WIDTH), (WIDTH, NEURONS), (VOCABULARY, WIDTH)
        return cls(*(_weights(random, *shape) for shape in shapes))

    def inputs(self, random: np.random.Generator, count: int) -> Floats:
        return random.standard_normal((count, self.embedding.shape[1]))

    def logits(self, inputs: Floats) -> Floats:
        states = inputs @ self.embedding.T
        return rms_normalised(states + np.tanh(states @ self.first.T) @ self.second.T) @ self.head.T


@dataclass(frozen=True)
class Fiber:
    name: str
    twin: TwoLayers
    reading: Callable[[Floats], Floats] = np.copy
    """How the twin reads an input before it embeds it."""

    def largest_difference(self, original: TwoLayers, inputs: Floats) -> float:
        return float(np.abs(self.twin.logits(self.reading(inputs)) - original.logits(inputs)).max())


def hidden_parameters(toy: TwoLayers) -> int:
    """How many of the first matrix's parameters act only on directions that no input has."""
    neurons, width = toy.first.shape
    return int(neurons * (width - np.linalg.matrix_rank(toy.embedding)))


def off_support(toy: TwoLayers, random: np.random.Generator) -> Fiber:
    support = np.linalg.qr(toy.embedding)[0]
    change = random.standard_normal(toy.first.shape)
    return Fiber("off-support weights", replace(toy, first=toy.first + change - change @ support @ support.T))


def wider(toy: TwoLayers, random: np.random.Generator) -> Fiber:
    reads, writes = random.standard_normal((2, toy.first.shape[1]))
    first, second = np.vstack([toy.first, reads, reads]), np.column_stack([toy.second, writes, -writes])
    return Fiber("a cancelling pair of neurons", replace(toy, first=first, second=second))


def mixed_embedding(toy: TwoLayers, random: np.random.Generator) -> Fiber:
    mixing = random.standard_normal((toy.embedding.shape[1],) * 2)
    twin = replace(toy, embedding=toy.embedding @ mixing)
    return Fiber(
        "another basis for the embedding", twin, lambda inputs: np.linalg.solve(mixing, inputs.T).T.astype(np.float64)
    )


def other_distribution(toy: TwoLayers, random: np.random.Generator) -> Fiber:
    """The twin's content is skewed and has other scales, but the same support, so it reaches the same outputs."""
    scales = random.uniform(0.5, 2, toy.embedding.shape[1])
    twin = _Bent(toy.embedding * scales, toy.first, toy.second, toy.head)
    return Fiber("another input distribution", twin, lambda inputs: np.sinh(inputs / scales + 1))


class _Bent(TwoLayers):
    def logits(self, inputs: Floats) -> Floats:
        return super().logits(np.arcsinh(inputs) - 1)


FIBERS = (off_support, wider, mixed_embedding, other_distribution)
