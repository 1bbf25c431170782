"""Opening the weights and the tokenizer that a server is compared with. Only a checkpoint needs torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from holdback.auditing.result import Norm
from holdback.core.option_groups import LoadOptions
from holdback.core.progress import Progress
from holdback.core.results import ModelSummary
from holdback.core.stats import Floats
from holdback.model.gguf_file import GgufFile, is_gguf, token_bytes

if TYPE_CHECKING:
    from holdback.model.opening import Model

_DIVIDING = ("granite", "minicpm")
"""These architectures divide their logits by `logit_scale`. The others multiply."""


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


def open_served(
    weights: "str | Model | None", loading: LoadOptions, progress: Progress
) -> tuple[ServedLayer | None, list[bytes | None]]:
    """The layer, if one is named, and each token's bytes, as far as they are known."""
    layer = None
    if isinstance(weights, str) and is_gguf(weights):
        progress.note(f"Opening {weights}")
        layer = _read_gguf(GgufFile(weights))
    elif weights is not None:
        layer = _read_checkpoint(
            open_beside_server(weights, loading, progress) if isinstance(weights, str) else weights
        )
    if loading.tokenizer is None:
        return layer, layer.tokens if layer else []
    if is_gguf(loading.tokenizer):
        return layer, GgufFile(loading.tokenizer).tokens()
    from holdback.model.config import read_tokenizer
    from holdback.model.source import locate

    trusted = loading.trust_remote_code
    return layer, tokens_of(read_tokenizer(locate(loading.tokenizer, with_code=trusted), trust_remote_code=trusted))


def _read_gguf(file: GgufFile) -> ServedLayer:
    def vector(name: str, factor: float = 1.0) -> Floats | None:
        return factor * file.values(name).astype(np.float64) if name in file.tensors else None

    with file.reading():
        head = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
        scale = (file.setting("logit_scale") or 1.0) ** (-1 if file.family.startswith(_DIVIDING) else 1)
        gain = vector("output_norm.weight")
        kind: Norm = "rms" if file.setting("attention.layer_norm_rms_epsilon") else "layer"
        return ServedLayer(
            width=file.values(head, [0]).shape[1],
            size=len(file.tensors[head].data),
            rows=lambda tokens: scale * file.values(head, list(tokens)).astype(np.float64),
            bias=vector("output.bias", scale),
            cap=file.setting("final_logit_softcapping") or None,
            norm=None if gain is None else kind,
            gain=gain,
            shift=vector("output_norm.bias"),
            tokens=file.tokens(),
        )


def open_beside_server(name: str, loading: LoadOptions, progress: Progress) -> "Model":
    """One layer at a time, and unless told otherwise on the processor: the server may be holding the accelerator."""
    from holdback.model.opening import open_model

    progress.note(f"Opening {name}")
    tokenizer = loading.tokenizer if loading.tokenizer and not is_gguf(loading.tokenizer) else None
    options = replace(loading, stream=True, dtype=loading.dtype.replace("auto", "float32"), tokenizer=tokenizer)
    return open_model(name, replace(options, device=loading.device.replace("auto", "cpu")))


def _read_checkpoint(model: "Model") -> ServedLayer:
    import torch

    from holdback.auditing.true_layer import read_last_layer

    layer = read_last_layer(model)
    head = layer.head

    def plain(tensor: torch.Tensor, factor: float = 1.0) -> Floats:
        values: Floats = tensor.detach().cpu().double().numpy() * factor
        return values

    return ServedLayer(
        width=head.weight.shape[1],
        size=len(head.weight),
        rows=lambda tokens: plain(head.weight[list(tokens)], head.scale),
        bias=None if head.bias is None else plain(head.bias, head.scale),
        cap=head.cap,
        norm=layer.norm,
        gain=None if layer.gain is None else plain(layer.gain),
        shift=None if layer.shift is None else plain(layer.shift),
        tokens=tokens_of(model.tokenizer)[: len(head.weight)],
        summary=model.summary,
    )


def tokens_of(tokenizer: Any) -> list[bytes | None]:
    added, pieces = tokenizer.added_tokens_decoder, tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    return token_bytes([None if token in added else piece for token, piece in enumerate(pieces)])
