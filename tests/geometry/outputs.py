"""Outputs of a planted last layer, with each of the faults that real ones have."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import log_softmax

from holdback.auditing.geometry.alignment import visible_layer

WIDTH, ROWS, TOKENS = 32, 792, 160


@dataclass
class Planted:
    vectors: np.ndarray
    weight: np.ndarray
    gain: np.ndarray
    norm: str | None

    def truth(self, columns, logits=False):
        return visible_layer(self.weight[columns], gain=self.gain, norm=self.norm, logits=logits)


def plant(
    seed=0, *, rows=ROWS, width=WIDTH, tokens=TOKENS, norm="rms", affine=0.0, bias=0.0, spread=1.0, strong=1.0, cap=None
):
    random = np.random.default_rng(seed)
    weight = random.standard_normal((tokens, width)) * spread / width**0.5
    weight[:, 0] *= strong
    states = random.standard_normal((rows, width))
    if norm == "layer":
        states -= states.mean(1, keepdims=True)
    if norm:
        states /= np.sqrt((states**2).mean(1, keepdims=True))
    gain = random.uniform(0.5, 2, width) if affine else np.ones(width)
    logits = (states * gain + affine * random.standard_normal(width)) @ weight.T + bias * random.standard_normal(tokens)
    return Planted(cap * np.tanh(logits / cap) if cap else logits, weight, gain, norm)


def log_probabilities(logits):
    return log_softmax(logits, axis=1)


def bfloat16(values):
    return torch.from_numpy(values).bfloat16().double().numpy()


def with_entry(values, value, row=5, column=7):
    changed = values.copy()
    changed[row, column] = value
    return changed


def repeating(values, rows):
    return np.concatenate([values, values[:rows]])


# name: (the layer, what happens to its outputs, the largest error of the layer up to a rotation)
RECOVERABLE = {
    "logits": ({}, np.copy, 1e-12),
    "log-softmax": ({}, log_probabilities, 1e-12),
    "log-softmax, rows centred": ({}, lambda z: z - z.mean(1, keepdims=True), 1e-12),
    "plain LayerNorm": ({"norm": "layer"}, log_probabilities, 1e-12),
    "LayerNorm, gain and small bias": ({"norm": "layer", "affine": 0.02}, log_probabilities, 1e-12),
    "LayerNorm, gain and bias": ({"norm": "layer", "affine": 1.0}, log_probabilities, 1e-12),
    "head bias": ({"bias": 1.0}, log_probabilities, 1e-12),
    "float16 rounding": ({}, lambda z: z.astype(np.float16).astype(float), 1e-3),
    "float16 array": ({}, lambda z: z.astype(np.float16), 1e-3),
    "bfloat16 rounding": ({}, bfloat16, 5e-3),
    "two decimals": ({}, lambda z: z.round(2), 5e-3),
    "soft cap far above the logits": ({"cap": 30}, np.copy, 2e-3),
    "ten duplicate rows": ({}, lambda z: repeating(z, 10), 1e-12),
    "one duplicate row, bfloat16": ({}, lambda z: bfloat16(repeating(z, 1)), 5e-3),
    "one NaN": ({}, lambda z: with_entry(z, np.nan), 1e-12),
    "one infinity": ({}, lambda z: with_entry(z, np.inf), 1e-12),
    "a masked token": ({}, lambda z: with_entry(z, -np.inf, row=slice(None)), 1e-12),
    "one misread entry": ({}, lambda z: with_entry(z, -90.0), 1e-12),
    "one direction x 10,000": ({"strong": 1e4}, np.copy, 1e-8),
    "one direction x 10,000, float32": ({"strong": 1e4}, lambda z: z.astype(np.float32), 1e-6),
    "one direction x 100, bfloat16": ({"strong": 100}, bfloat16, 5e-3),
}
