"""A language model that is only a last layer: each prompt gets a random state on the norm's sphere."""

import hashlib
import itertools
import string
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

PAIRS = [f" {first}{second}".encode() for first, second in itertools.product(string.ascii_letters, repeat=2)]


@dataclass
class Position:
    token: int
    raw: np.ndarray
    processed: np.ndarray
    """After the bias, the constraint and the temperature."""


class Engine:
    def __init__(self, width=16, size=600, seed=0):
        random = np.random.default_rng(seed)
        self.width, self.size = width, size
        self.layer = 2.5 * random.standard_normal((size, width)) / width**0.5
        self.bias = np.zeros(size)
        # As in a trained model, parts of characters and control codes are unlikely.
        self.bias[:32] = self.bias[127:256] = -6
        self.names = [bytes([byte]) for byte in range(256)] + PAIRS[: size - 256]
        self.round_logits = lambda logits: logits
        self.radius = 1.0

    def encode(self, prompt):
        return list(prompt.encode()) if isinstance(prompt, str) else list(prompt)

    def text(self, token):
        return self.names[token].decode(errors="replace")

    def logits(self, tokens):
        seed = int.from_bytes(hashlib.sha256(repr(tokens).encode()).digest()[:8])
        state = np.random.default_rng(seed).standard_normal(self.width)
        return self.round_logits(self.layer @ (self.radius * state / np.sqrt(np.mean(state**2))) + self.bias)

    def score(self, tokens):
        """The positions of a prompt, from its second token on."""
        values = [log_softmax(self.logits(tokens[:at])) for at in range(1, len(tokens))]
        return [Position(token, each, each) for token, each in zip(tokens[1:], values, strict=True)]

    def generate(self, tokens, length, *, temperature, seed=None, bias=None, allowed=None, choices=None):
        """`choices` are the texts that the whole answer must be one of."""
        random, positions, written = np.random.default_rng(seed), [], b""
        for _ in range(length):
            logits = self.logits([*tokens, *(position.token for position in positions)])
            steered = logits.copy()
            for token, amount in (bias or {}).items():
                steered[int(token)] += amount
            if choices:
                whole = [choice.encode() for choice in choices]
                if written in whole:
                    break
                allowed = [choice[len(written)] for choice in whole if choice.startswith(written)]
            if allowed:
                steered[np.setdiff1d(np.arange(self.size), allowed)] = -np.inf
            processed = log_softmax(steered / (temperature or 1))
            token = int((processed + (random.gumbel(size=self.size) if temperature else 0)).argmax())
            positions.append(Position(token, log_softmax(logits), processed))
            written += self.names[token]
        return positions
