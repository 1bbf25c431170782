"""The paper's two toy models, whose every weight is known."""

import math
from dataclasses import dataclass

import numpy as np

from holdback.stats import Floats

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
