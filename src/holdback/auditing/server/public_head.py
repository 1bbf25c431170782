"""Whether the last layer that a server runs is a public base's, so that giving it away is no loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from holdback.auditing.options import AuditOptions
from holdback.auditing.served import ServedLayer, open_beside_server, open_served
from holdback.core.ancestry import unconfirmed, unread_card
from holdback.core.errors import own_base
from holdback.core.progress import Progress
from holdback.core.stats import Floats
from holdback.model.gguf_file import GgufFile, is_gguf

if TYPE_CHECKING:
    from holdback.model.opening import Model

_ROWS_AT_ONCE = 4096
_NORM_TOLERANCE = 1e-6
"""A checkpoint's gain and shift are fitted to its norm's float32 outputs, where a GGUF file's are read."""


@dataclass(frozen=True)
class PublicHead:
    is_public: bool | None = None
    """None if there was no public base to compare with."""
    base: str | None = None
    """The public base that has this layer, or else the first that was compared."""
    not_tried: tuple[str, ...] = ()


def open_weights(name: str, options: AuditOptions, progress: Progress) -> "str | Model":
    """A GGUF file stays a name."""
    return name if is_gguf(name) else open_beside_server(name, options.loading.with_base(options.base), progress)


def find_public_head(
    weights: "str | Model", served: ServedLayer, given: Sequence[str], options: AuditOptions, progress: Progress
) -> PublicHead:
    """`given` is the owner's `--base`. A GGUF file names no ancestors, so only those count for one."""
    compared, not_tried = [], []

    def has_the_layer(base: "str | Model") -> bool:
        layer, _ = open_served(base, options.loading.with_base(options.base), progress)
        return layer is not None and _same_layer(served, layer)

    for name in given:
        if not isinstance(weights, str) and not is_gguf(name):
            continue
        base = open_weights(name, options, progress)
        if not has_the_layer(base):
            compared.append(name)
        elif np.array_equal(_value_counts(weights), _value_counts(base)):
            raise own_base(str(options.weights), name)
        else:
            return PublicHead(True, name)
    if not isinstance(weights, str):
        from holdback.model.bases import open_bases

        bases = open_bases(weights, [name for name in given if not is_gguf(name)], note=progress.note)
        for opened in bases.opened:
            same = has_the_layer(opened)
            if opened.is_public and same:
                return PublicHead(True, opened.source.name)
            if opened.is_public:
                compared.append(opened.source.name)
            elif same:
                cause = unconfirmed(opened.source.name, opened.ancestor.ground)
                not_tried.append(
                    f"public head: the last layer is its base's, but {cause}; if it is public, give --base"
                )
        not_tried += [f"public head: {unread_card(name)}" for name in bases.ancestry.unread]
        not_tried += [f"public head: {each}" for each in bases.unopened]
    return PublicHead(False if compared else None, next(iter(compared), None), tuple(not_tried))


def _value_counts(weights: "str | Model") -> NDArray[np.int64]:
    """How often each float16 value occurs in the layers' matrices. Conversion to GGUF keeps this."""
    counts = np.zeros(2**16, dtype=np.int64)
    for matrix in _layer_matrices(weights):
        counts += np.bincount(matrix.astype(np.float16).view(np.uint16).ravel(), minlength=2**16)
    return counts


def _layer_matrices(weights: "str | Model") -> Iterator[NDArray[np.floating]]:
    if isinstance(weights, str):
        file = GgufFile(weights)
        with file.reading():
            tensors = (file.values(name) for name in file.tensors if name.startswith("blk."))
            yield from (tensor for tensor in tensors if tensor.ndim > 1)
        return
    for index in range(weights.architecture.depth):
        parameters = weights.weights.layer(index).parameters()
        yield from (each.detach().float().cpu().numpy() for each in parameters if each.ndim > 1)


def _same_layer(served: ServedLayer, base: ServedLayer) -> bool:
    """Value for value. Quantising changes a layer by as much as tuning can, so the two cannot be told apart."""
    if (served.width, served.size, served.norm) != (base.width, base.size, base.norm):
        return False
    own, public = _norm_values(served), _norm_values(base)
    blocks = (range(start, min(start + _ROWS_AT_ONCE, served.size)) for start in range(0, served.size, _ROWS_AT_ONCE))
    return (
        bool(np.abs(own - public).max() <= _NORM_TOLERANCE * np.abs(public).max())
        and np.array_equal(_or_zeros(served.bias, served.size), _or_zeros(base.bias, base.size))
        and all(np.array_equal(served.rows(block), base.rows(block)) for block in blocks)
    )


def _norm_values(layer: ServedLayer) -> Floats:
    return np.concatenate([_or_zeros(layer.gain, layer.width), _or_zeros(layer.shift, layer.width)])


def _or_zeros(values: Floats | None, size: int) -> Floats:
    return np.zeros(size) if values is None else values
