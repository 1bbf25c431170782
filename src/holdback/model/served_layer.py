"""The last layer of the weights that a server runs, in one form for a checkpoint and a GGUF file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from holdback.results.common import ModelSummary
from holdback.results.recovery import Norm
from holdback.stats import Floats


@dataclass(frozen=True, kw_only=True)
class ServedLayer:
    """logits = rows · (normalise(x) · gain + shift) + bias, under a soft cap if there is one."""

    width: int
    size: int
    rows: Callable[[Sequence[int]], Floats]
    bias: Floats | None
    cap: float | None
    norm: Norm | None
    gain: Floats | None
    shift: Floats | None
    tokens: list[bytes | None]
    summary: ModelSummary | None = None
