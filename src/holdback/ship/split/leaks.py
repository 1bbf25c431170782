"""The last check on a public bundle: its written files are read back, and searched for the private layers' values."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import torch

from holdback.core.errors import InputError
from holdback.model.tensors import Tensors

_CHUNK = 2**22
_WINDOW, _MIN_SIGN_CHANGES = 16, 3
_MAX_WINDOWS, _MAX_PUBLIC_STRIDE = 2**21, 64
_MULTIPLIERS = torch.tensor([0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB, 0x2545F4914F6CDD1D])


def refuse_leaks(public: Tensors, source: Tensors, private_names: Sequence[str]) -> int:
    """`private_names` are the private layers' tensors in `source`. Returns how long a run of their values is found.

    Private windows start at every p-th value and public ones at every q-th. As p is odd and q a power of two, a
    shared run of p·q values holds the start of both kinds at one place.
    """
    signatures = {name: _signature(source[name]) for name in private_names}
    by_signature: dict[object, str] = {signature: name for name, signature in signatures.items() if signature}
    sizes = {signature[0] for signature in signatures.values() if signature}
    private = _WindowIndex(source, private_names)
    spread = max(1, sum(public[name].numel() for name in public.names) / _MAX_WINDOWS)
    stride = min(_MAX_PUBLIC_STRIDE, 2 ** math.ceil(math.log2(spread)))
    for name in public.names:
        tensor = public[name]
        signature = _signature(tensor) if tensor.numel() in sizes else None
        if name in signatures or signature in by_signature:
            raise _leak(name, "the values", by_signature.get(signature, name))
        if origin := private.origin_of(tensor, stride):
            raise _leak(name, "some of the values", origin)
    return private.stride * stride + _WINDOW - 1


def _leak(public: str, what: str, private: str) -> InputError:
    return InputError(
        f"The public tensor {public} holds {what} of the private {private}",
        "Layers that share or repeat weights must be on one side: keep more of them private.",
    )


def _signature(tensor: torch.Tensor) -> tuple[int, bytes] | None:
    """None for a constant, such as an untrained norm's ones, which tells nothing.

    A matrix is known by how often each bfloat16 value occurs in it, which finds a transposed, reshaped or rounded
    copy too. That is too coarse for a vector of near-equal gains, so a vector is known by its values.
    """
    flat = tensor.reshape(-1)
    if not flat.numel() or all(bool((chunk == flat[0]).all()) for chunk in flat.split(_CHUNK)):
        return None
    if tensor.squeeze().ndim < 2:
        return flat.numel(), hashlib.sha256(flat.float().numpy().tobytes()).digest()
    counts = torch.zeros(2**16, dtype=torch.long)
    for chunk in flat.split(_CHUNK):
        counts += (chunk.bfloat16().view(torch.int16).int() + 2**15).bincount(minlength=2**16)
    return flat.numel(), hashlib.sha256(counts.numpy().tobytes()).digest()


class _WindowIndex:
    """Hashes of short runs of the private values, along rows and along columns, to find a slice or a fused tensor."""

    def __init__(self, source: Tensors, names: Sequence[str]) -> None:
        self._source, self._names = source, names
        self.stride = math.ceil(sum(source[name].numel() for name in names) / _MAX_WINDOWS) | 1
        hashes, owners = [torch.zeros(1, dtype=torch.long)], [torch.tensor([-1], dtype=torch.int32)]
        for number, name in enumerate(names):
            for windows in self._windows_of(name):
                hashes.append(_hashes(windows))
                owners.append(torch.full((len(windows),), number, dtype=torch.int32))
        self._hashes, order = torch.cat(hashes).sort()
        self._owners = torch.cat(owners)[order]

    def origin_of(self, tensor: torch.Tensor, stride: int) -> str | None:
        """The private tensor with which this one shares a run of values."""
        for windows in _windows(tensor, stride):
            hashes = _hashes(windows)
            places = torch.searchsorted(self._hashes, hashes).clamp(max=len(self._hashes) - 1)
            for at in ((self._hashes[places] == hashes) & (self._owners[places] >= 0)).nonzero().flatten():
                name = self._names[int(self._owners[places[at]])]
                if any((own == windows[at]).all(1).any() for own in self._windows_of(name)):
                    return name
        return None

    def _windows_of(self, name: str) -> Iterator[torch.Tensor]:
        """Those that look trained. Gains, decay rates, masks and repeated values can agree between layers by chance."""
        tensor = self._source[name]
        for layout in (tensor, tensor.mT) if tensor.ndim > 1 else (tensor,):
            for windows in _windows(layout, self.stride):
                changes = (windows < 0).diff().sum(1)
                distinct = 1 + windows.sort().values.diff().count_nonzero(1)
                yield windows[(changes >= _MIN_SIGN_CHANGES) & (distinct > _WINDOW // 2)]


def _windows(tensor: torch.Tensor, stride: int) -> Iterator[torch.Tensor]:
    """The bits of the values in bfloat16, so that a rounded copy is found too."""
    if tensor.numel() >= _WINDOW:
        for windows in tensor.reshape(-1).unfold(0, _WINDOW, stride).split(_CHUNK // _WINDOW):
            yield windows.to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True).view(torch.int16)


def _hashes(windows: torch.Tensor) -> torch.Tensor:
    return (windows.flatten().view(torch.long).view(-1, len(_MULTIPLIERS)) * _MULTIPLIERS).sum(1)
