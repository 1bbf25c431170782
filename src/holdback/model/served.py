"""Opening the weights and the tokenizer that a server is compared with. Only a checkpoint needs torch."""

from typing import Any

from holdback.model.gguf_file import is_gguf, read_gguf_layer, read_gguf_tokens
from holdback.model.served_layer import ServedLayer
from holdback.model.token_bytes import token_bytes
from holdback.run.progress import Progress
from holdback.settings.audit import AuditSettings
from holdback.settings.trace import MatchSettings
from holdback.stats import Floats


def open_served(
    name: str | None, settings: AuditSettings | MatchSettings, progress: Progress
) -> tuple[ServedLayer | None, list[bytes | None]]:
    """The layer, if one is named, and each token's bytes, as far as they are known."""
    layer = None
    if name is not None:
        progress.note(f"Opening {name}")
        layer = read_gguf_layer(name) if is_gguf(name) else _read_checkpoint(name, settings)
    if settings.tokenizer is None:
        return layer, layer.tokens if layer else []
    if is_gguf(settings.tokenizer):
        return layer, read_gguf_tokens(settings.tokenizer)
    from holdback.model.config import read_tokenizer
    from holdback.model.source import locate

    trusted = settings.trust_remote_code
    return layer, _tokens(read_tokenizer(locate(settings.tokenizer, with_code=trusted), trust_remote_code=trusted))


def _read_checkpoint(name: str, settings: AuditSettings | MatchSettings) -> ServedLayer:
    import torch

    from holdback.model.last_layer import read_last_layer
    from holdback.model.opening import open_model
    from holdback.model.options import LoadOptions

    # One layer at a time, on the processor: the server may be holding the accelerator and most of the memory.
    options = LoadOptions(
        device="cpu",
        stream=True,
        tokenizer=settings.tokenizer if settings.tokenizer and not is_gguf(settings.tokenizer) else None,
        trust_remote_code=settings.trust_remote_code,
        allow_pickle=settings.allow_pickle,
    )
    model = open_model(name, options)
    layer = read_last_layer(model)
    head = layer.head

    def plain(tensor: torch.Tensor, factor: float = 1.0) -> Floats:
        values: Floats = tensor.detach().double().numpy() * factor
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
        tokens=_tokens(model.tokenizer)[: len(head.weight)],
        summary=model.summary,
    )


def _tokens(tokenizer: Any) -> list[bytes | None]:
    added, pieces = tokenizer.added_tokens_decoder, tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    return token_bytes([None if token in added else piece for token, piece in enumerate(pieces)])
