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
        self.unseeded = np.random.default_rng(seed)
        """So that two equal engines get the same requests from an audit."""
        self.cumulative = False
        """Whether one number picks the token, as in llama.cpp. Otherwise the tokens race, as in PyTorch."""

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

    def generate(self, tokens, length, *, temperature, seed=None, bias=None, allowed=None, choices=None, **cuts):
        """`choices` are the texts that the whole answer must be one of. `cuts` are top_k, top_p and min_p."""
        random, positions, written = self.unseeded if seed is None else np.random.default_rng(seed), [], b""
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
            token = self.sample(processed, random, **cuts) if temperature else int(processed.argmax())
            positions.append(Position(token, log_softmax(logits), processed))
            written += self.names[token]
        return positions

    def sample(self, values, random, top_k=0, top_p=1, min_p=0):
        order = np.argsort(-values, kind="stable")[: top_k if top_k > 0 else None]
        shares = np.exp(values[order]) / np.exp(values[order]).sum()
        kept = (shares >= min_p * shares[0]) & ((shares.cumsum() - shares < top_p) | (top_p == 1))
        order, shares = order[kept], shares[kept]
        if self.cumulative:
            return int(order[np.searchsorted(shares.cumsum(), random.random() * shares.sum())])
        return int(order[(values + random.gumbel(size=self.size))[order].argmax()])
