"""A customer's mark: Gaussian patterns drawn from the owner's secret and the customer's name.

Version 1 is specified in docs/trace.md and pinned by stored test vectors. A mark must be found years after it was
made, so a change to `Pattern`, `token_features` or a label is a new version beside this one, and never an edit.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch.nn.functional import normalize

from holdback.core.errors import RunError
from holdback.data import load_corpus
from holdback.guarding.secret_files import mark_secret
from holdback.guarding.text_mark import framed, pattern_key
from holdback.model import replay
from holdback.model.batches import Batch, Row, make_batches
from holdback.model.devices import fast_matmul
from holdback.model.head import read_head
from holdback.model.opening import Model
from holdback.model.stitching import PartCache
from holdback.model.weights import Weights
from holdback.trace.options import MARK_KL, ROW_TOKENS

VERSION = 1
FEATURES = 32
TABLE, MAP = "boundary table", "boundary map"
NOBODY = ""
"""The name for draws that all customers share. No customer has it."""
CALIBRATION_TOKENS = 2048
_UNIT = 4096
_CHUNK_ROWS = 4096
_CACHED_VALUES = 2**14
_TRIES = 12


@dataclass(frozen=True)
class Secret:
    value: bytes = field(repr=False)

    @classmethod
    def from_environment(cls, keys: str | None = None) -> "Secret":
        """From its variable, or else from beside the file of keys."""
        return cls(mark_secret(keys).encode())


PUBLIC = Secret(b"")
"""For draws that hide nothing. No owner's secret is empty."""


class Pattern:
    """Matrices of independent standard normal values, one for each label. Any row can be drawn on its own."""

    def __init__(self, secret: Secret, customer: str) -> None:
        self._key = pattern_key(secret.value, customer)

    @property
    def identity(self) -> str:
        """Tells patterns apart in a run folder's private state. No pattern follows from it."""
        return hashlib.shake_256(framed(self._key, b"identity")).hexdigest(8)

    def rows(self, label: str, indices: Sequence[int], width: int) -> torch.Tensor:
        start, values = framed(self._key, label.encode()), np.empty((len(indices), width), np.float32)
        step = max(1, _CACHED_VALUES // width)
        for at in range(0, len(indices), step):
            streams = (hashlib.shake_256(start + row.to_bytes(8, "little")) for row in indices[at : at + step])
            drawn = np.frombuffer(b"".join(stream.digest(2 * width) for stream in streams), "<u2")
            quantiles().take(drawn.reshape(-1, width), out=values[at : at + step], mode="clip")
        return torch.from_numpy(values)


@functools.cache
def quantiles() -> NDArray[np.float32]:
    """The normal distribution's 65,536 quantiles in steps of 1/4096, which float32 holds exactly."""
    steps: NDArray[np.float64] = np.rint(_UNIT * ndtri((np.arange(2**16) + 0.5) / 2**16))
    return (steps / _UNIT).astype(np.float32)


@torch.no_grad()
def token_features(secret: Secret, embedding: torch.Tensor) -> torch.Tensor:
    """A unit vector for each token: its embedding at length 1, less the mean of those, under a secret projection."""
    projection = Pattern(secret, NOBODY).rows("features", range(embedding.shape[1]), FEATURES).double()
    projected = torch.cat([normalize(rows.cpu().double()) @ projection for rows in embedding.split(_CHUNK_ROWS)])
    return normalize(projected - projected.mean(0)).float()


@dataclass(frozen=True)
class BoundaryMark:
    """Adds a vector to each hidden state that depends on its token alone, so repeated queries do not average it away.

    A third is a table, which a copy of the states learns. The rest is a linear map with few inputs, which a copy that
    only distils the outputs learns too.
    """

    pattern: Pattern
    features: torch.Tensor
    """From `token_features`. All customers share them."""
    size: float
    """The RMS of one added value."""

    def __call__(self, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`states` is [..., width], and `ids` is [...]."""
        tokens, places = ids.cpu().long().unique(return_inverse=True)
        table = self.pattern.rows(TABLE, tokens.tolist(), states.shape[-1])
        linear = self.pattern.rows(MAP, range(FEATURES), states.shape[-1])
        added = (table + math.sqrt(2) * self.features[tokens] @ linear) * (self.size / math.sqrt(3))
        return (states + added.to(states.device)[places.to(states.device)]).to(states.dtype)


@dataclass(frozen=True)
class Calibration:
    strength: float
    divergence: float
    """KL(unmarked ‖ marked) at that strength, in nats a token."""


def calibrate(divergence: Callable[[float], float], guess: float, budget: float, least: float = 0.8) -> Calibration:
    """A strength that spends from `least` of the budget to all of it, or else the strongest tried that stays within."""
    tried: list[Calibration] = []
    strength = guess
    for _ in range(_TRIES):
        tried.append(last := Calibration(strength, divergence(strength)))
        if least * budget <= last.divergence <= budget:
            return last
        # KL grows with the square of a small change.
        factor = math.sqrt((1 + least) / 2 * budget / max(last.divergence, 1e-12))
        strength *= min(max(factor, 0.05), 20) if math.isfinite(factor) else 0.05
        weaker = max((each.strength for each in tried if each.divergence <= budget), default=0)
        stronger = min((each.strength for each in tried if not each.divergence <= budget), default=math.inf)
        if not weaker < strength < stronger:
            strength = math.sqrt(weaker * stronger)
    if within := [each for each in tried if each.divergence <= budget]:
        return max(within, key=lambda each: each.strength)
    raise RunError(f"No mark stayed within a KL of {budget:g}", "Raise the budget, or use --dtype float32.")


@torch.no_grad()
def calibrate_boundary(
    weights: Weights, parts: PartCache, layer: int, rows: Sequence[Row], budget: float = MARK_KL
) -> Calibration:
    """The `size` of a mark on what `layer` gives, for any customer. It needs the whole model, and no secret.

    Each row gets another pattern, and a quarter of the budget is left for how patterns and texts differ.
    """
    architecture, shell = weights.architecture, parts.shell(weights)
    batches, head = make_batches(rows, architecture.device), read_head(architecture, shell)
    features = token_features(PUBLIC, shell.get_input_embeddings().weight)

    def run(streams: list[replay.Stream], indices: range) -> list[replay.Stream]:
        for index in indices:
            module = parts.layer(weights, index)
            for stream in streams:
                stream.step(index, module)
        return streams

    def marked(stream: replay.Stream, batch: Batch, size: float) -> replay.Stream:
        stream = stream.fork()
        for at, row in enumerate(batch.rows if size else ()):
            mark = BoundaryMark(Pattern(PUBLIC, str(row)), features, size)
            stream.hidden[at] = mark(stream.hidden[at], batch.ids[at])
        return stream

    def head_states(size: float) -> tuple[torch.Tensor, ...]:
        starts = [marked(stream, batch, size) for stream, batch in zip(boundary, batches, strict=True)]
        ends = zip(run(starts, range(layer + 1, architecture.depth)), batches, strict=True)
        states = [replay.leave(architecture, shell, batch.ids, stream.hidden)[batch.real] for stream, batch in ends]
        return tuple(torch.cat(states).split(head.chunk_tokens))

    def divergence(size: float) -> float:
        total = 0.0
        for first, second in zip(clean, head_states(size), strict=True):
            wanted, own = head.logits(first).log_softmax(-1), head.logits(second).log_softmax(-1)
            total += float(torch.sub(wanted, own, out=own).mul_(wanted.exp_()).sum())
        return total / sum(map(len, rows))

    with fast_matmul(architecture.device):
        boundary = run([replay.enter(architecture, shell, batch.ids) for batch in batches], range(layer + 1))
        clean = head_states(0)
        typical = float(boundary[0].hidden[batches[0].real].float().square().mean(-1).sqrt().median())
        return calibrate(divergence, 0.03 * typical, 0.75 * budget, least=0.85)


def built_in_rows(model: Model, tokens: int) -> list[Row]:
    longest = model.row_limit(ROW_TOKENS)
    corpus = load_corpus([], model.tokenizer, rows=tokens, max_tokens=longest, seed=0, token_limit=tokens)
    model.check_rows(rows := [example.ids for example in corpus.examples])
    return [*rows]


def first_tokens(rows: Sequence[Row], tokens: int) -> list[Row]:
    """The first rows, up to the one that brings their tokens to this number."""
    before = itertools.accumulate(map(len, rows), initial=0)
    return [row for row, count in zip(rows, before, strict=False) if count < tokens]
