"""The network of EX-Priv's Theorem 1: layers of X + softmax(XQ (XK)ᵀ / (√d_Q ‖X‖²)) X."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from holdback.stats import Floats

TOKENS, WIDTH, HEAD_WIDTH = 8, 16, 4
BOUND = 2.5
"""D, the spectral norm of every Q and K. It puts the predicted transition near the middle."""


@dataclass(frozen=True)
class Layer:
    query: Floats
    key: Floats

    @classmethod
    def draw(cls, random: np.random.Generator) -> "Layer":
        matrices = random.standard_normal((2, WIDTH, HEAD_WIDTH))
        return cls(*(BOUND * matrix / np.linalg.norm(matrix, 2) for matrix in matrices))

    def attention(self, states: Floats) -> Floats:
        scores = states @ self.query @ (states @ self.key).T
        weights: Floats = softmax(scores / (math.sqrt(HEAD_WIDTH) * np.linalg.norm(states, 2) ** 2), axis=1)
        return weights

    def __call__(self, states: Floats) -> Floats:
        return states + self.attention(states) @ states


def spread(states: Floats) -> float:
    """The share of the states' norm that differs between tokens: 0 when they have collapsed, and at most 1."""
    return float(np.linalg.norm(states - states.mean(0)) / np.linalg.norm(states))


def spreads(layers: list[Layer], states: Floats) -> list[float]:
    """After each layer."""
    found = []
    for layer in layers:
        # A layer commutes with scaling, so this changes nothing but the risk of overflow.
        states = layer(states / np.linalg.norm(states))
        found.append(spread(states))
    return found


@dataclass(frozen=True)
class Construction:
    """The victim's layer and the input from the proof of statement 2."""

    layer: Layer
    states: Floats
    beta: float

    @property
    def transition(self) -> float:
        return math.log2(2 / (1 + self.beta))


def construct() -> Construction:
    """Every column of the input is one vector v ⊥ 1, and Q = K attend along it as strongly as D allows.

    The proof needs v to be an eigenvector of the attention, so v is the best of those with as many +1 as −1.
    """
    matrix = np.zeros((WIDTH, HEAD_WIDTH))
    matrix[:, 0] = BOUND / math.sqrt(WIDTH)
    layer, candidates = Layer(matrix, matrix), []
    for count in range(1, TOKENS // 2 + 1):
        vector = np.repeat([1.0, -1.0, 0.0], [count, count, TOKENS - 2 * count])
        states = np.outer(vector, np.ones(WIDTH))
        beta = np.linalg.norm(layer.attention(states) @ vector) / np.linalg.norm(vector)
        candidates.append(Construction(layer, states, float(beta)))
    return max(candidates, key=lambda candidate: candidate.beta)
