"""The check that every model passes before it is scored: most ways to run part of a model fail silently."""

from typing import Any

import torch

from holdback.core.errors import HoldbackError, InputError, RunError, first_line
from holdback.model import replay
from holdback.model.architecture import UNSUPPORTED_FIX
from holdback.model.devices import dtype_name
from holdback.model.head import read_head
from holdback.model.internals import quiet
from holdback.model.stitching import PartCache
from holdback.model.weights import Weights


@torch.no_grad()
def check_replay(weights: Weights, parts: PartCache) -> None:
    """Compare logits from the model's own masked forward with those from the layer-by-layer path.

    The two batches differ in their padding, which only the first masks. So this also shows that the model
    is causal and that padding cannot reach a score.
    """
    architecture = weights.architecture
    length = min(8, architecture.context_length or 8)
    ids = torch.randint(architecture.vocabulary_size, (2, length), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) < torch.tensor([[length], [length // 2]])
    ids, real = ids.to(architecture.device), real.to(architecture.device)
    try:
        whole = _own_logits(weights, parts, ids, real)[real].float()
        stepped = _replayed_logits(weights, parts, ids * real)[real]
    except (HoldbackError, MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # An unusual architecture fails in its own way.
        raise InputError(
            f"{architecture.name} cannot be run layer by layer ({first_line(error)})", UNSUPPORTED_FIX
        ) from error
    if not torch.isfinite(whole).all():
        raise not_finite(architecture.name, architecture.dtype)
    tolerance = 1e-3 if architecture.dtype == torch.float32 else 0.1
    if not (stepped - whole).norm() <= tolerance * whole.norm():
        raise InputError(f"{architecture.name} gives other logits when it is run layer by layer", UNSUPPORTED_FIX)


def not_finite(subject: str, dtype: torch.dtype) -> RunError:
    fix = "Check the weights for NaN or infinite values."
    return RunError(
        f"The loss of {subject} is not finite in {dtype_name(dtype)}",
        fix if dtype == torch.float32 else f"Try --dtype float32. {fix}",
    )


def _own_logits(weights: Weights, parts: PartCache, ids: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    architecture, shell = weights.architecture, parts.shell(weights)

    def run_layer(index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
        output = parts.layer(weights, index)(hidden, *call[0], **call[1])
        architecture.layer_outputs = None if isinstance(output, torch.Tensor) else len(output)
        return output

    with replay.with_proxies(architecture, shell, run_layer), quiet():
        logits: torch.Tensor = shell(input_ids=ids, attention_mask=real.long(), use_cache=False).logits
    return logits


def _replayed_logits(weights: Weights, parts: PartCache, ids: torch.Tensor) -> torch.Tensor:
    architecture, shell = weights.architecture, parts.shell(weights)
    stream = replay.enter(architecture, shell, ids).fork()
    for index in range(architecture.depth):
        stream.step(index, parts.layer(weights, index))
    return read_head(architecture, shell).logits(replay.leave(architecture, shell, ids, stream.hidden))
