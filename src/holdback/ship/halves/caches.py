"""What each half of a split model keeps of a conversation: its cache, and the transcript that the private layers
need.

The three numbers are a token's id, its entry in the attention mask, and its position. Where a caller gave no
mask or no positions, the entry is `NOT_GIVEN`, and the model falls back on its own default as it would unsplit.
"""

import copy
import functools
import inspect
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import cache_utils as caches

from holdback.core.errors import InputError
from holdback.model.decoder import CACHE_NAMES
from holdback.model.internals import Network

ID, MASK, POSITION = range(3)
NOT_GIVEN = -1


def transcribe(
    ids: torch.Tensor, mask: torch.Tensor | None = None, positions: torch.Tensor | None = None
) -> torch.Tensor:
    transcript = torch.full((*ids.shape, 3), NOT_GIVEN, dtype=torch.int32)
    transcript[..., ID] = ids
    if mask is not None:
        transcript[..., MASK] = mask[:, -ids.shape[1] :] != 0
    if positions is not None:
        # Counting along a mask gives -1 to the padding, whose position nothing reads.
        transcript[..., POSITION] = positions.clamp(min=0)
    return transcript


def stack(transcripts: Sequence[torch.Tensor], offsets: Sequence[int]) -> torch.Tensor:
    """The rows of all, each after as much padding as its offset, and with masks and positions spelt out."""
    length = max(offset + each.shape[1] for each, offset in zip(transcripts, offsets, strict=True))
    stacked, row = np.zeros((sum(map(len, transcripts)), length, 3), np.int32), 0
    for each, offset in zip((each.numpy() for each in transcripts), offsets, strict=True):
        own = stacked[row : (row := row + len(each)), offset : offset + each.shape[1]]
        own[..., ID], own[..., MASK] = each[..., ID], each[..., MASK] != 0
        own[..., POSITION] = np.where(each[..., POSITION] == NOT_GIVEN, np.arange(each.shape[1]), each[..., POSITION])
    return torch.from_numpy(stacked)


def is_given(transcript: torch.Tensor, column: int) -> bool:
    return bool((transcript[..., column] != NOT_GIVEN).any())


def is_token(transcript: torch.Tensor) -> torch.Tensor:
    """False for padding."""
    return transcript[..., MASK] != 0


def stretches(transcript: torch.Tensor) -> list[range]:
    """The fewest runs of tokens that each have their positions either given or not."""
    _, counts = (transcript[0, :, POSITION] == NOT_GIVEN).unique_consecutive(return_counts=True)
    return [range(stop - count, stop) for stop, count in zip(counts.cumsum(0).tolist(), counts.tolist(), strict=True)]


class CacheHandle:
    """Names a customer's cache to the private half. It lives as long as that cache or any copy of it."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(16)

    def __deepcopy__(self, _memo: object) -> "CacheHandle":
        return self


class PublicCache(caches.DynamicCache):  # type: ignore[misc]
    """A cache that also keeps the transcript of what it holds.

    Beam search and assisted decoding rearrange a cache. The transcript follows, and the private half then finds
    the rows that it needs by their content, so that the two caches cannot drift apart unnoticed.
    """

    transcript: torch.Tensor | None
    conversation: CacheHandle

    @classmethod
    def adopt(cls, cache: Any) -> "PublicCache":
        """In place, since `generate` and its caller keep the object that they made."""
        if not isinstance(cache, cls):
            if any(map(_is_filled, cache.layers)):
                raise InputError("This cache was filled by another model", "Start from an empty DynamicCache.")
            cache.__class__ = cls
            cache.transcript, cache.conversation = None, CacheHandle()
        adopted: PublicCache = cache
        return adopted

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._keep(beam_idx.cpu())

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        super().batch_select_indices(indices)
        self._keep(torch.as_tensor(indices).cpu())

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        if self.transcript is not None:
            self.transcript = self.transcript.repeat_interleave(repeats, dim=0)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self._keep((slice(None), slice(int(tokens_to_remove) or None)))

    def reset(self) -> None:
        super().reset()
        self.transcript = None

    def _keep(self, index: Any) -> None:
        if self.transcript is not None:
            self.transcript = self.transcript[index]


class PrivateCache:
    """What the private layers remember of one conversation."""

    def __init__(self, config: Any) -> None:
        self.cache = caches.DynamicCache(config=config)
        slots = self.cache.layers
        # A slot that keeps only its window cannot go back. The window itself comes from the mask.
        slots[:] = [caches.DynamicLayer() if type(s) is caches.DynamicSlidingWindowLayer else s for s in slots]
        self.transcript: torch.Tensor | None = None

    def empty_copy(self) -> "PrivateCache":
        """Of an empty one. Reading a config again takes as long as a small layer does."""
        twin = copy.copy(self)
        twin.cache, slots = copy.copy(self.cache), self.cache.layers
        twin.cache.layers = [(copy.copy if type(s) is caches.DynamicLayer else copy.deepcopy)(s) for s in slots]
        return twin

    @property
    def length(self) -> int:
        return 0 if self.transcript is None else self.transcript.shape[1]

    @property
    def is_recurrent(self) -> bool:
        return not any(isinstance(slot, caches.CacheLayerMixin) for slot in self.cache.layers)

    @property
    def nbytes(self) -> int:
        held = [self.transcript]
        for slot in self.cache.layers:
            for value in (slot.keys, slot.values) if type(slot) is caches.DynamicLayer else vars(slot).values():
                held += value.values() if type(value) is dict else [value]
        tensors = {id(value): value for value in held}.values()
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors if isinstance(tensor, torch.Tensor))

    def rewind(self, rows: list[int], length: int) -> bool:
        """Keep these rows' first `length` tokens, or say that this cannot be done, as with a recurrent state."""
        assert self.transcript is not None
        moves = rows != list(range(len(self.transcript)))
        if excess := self.transcript.shape[1] - length:
            if any(type(slot) is not caches.DynamicLayer for slot in self.cache.layers):
                return False
            self.cache.crop(-excess)
        if moves:
            self.cache.reorder_cache(torch.tensor(rows))
        if moves or excess:
            self.transcript = self.transcript[rows, :length]
        return True


def merge_slots(merged: PrivateCache, pasts: Sequence[tuple[slice, PrivateCache]], rows: int, slots: int) -> None:
    """Copy each past into its rows of an empty cache, padded on the left to the longest."""
    length = max(past.length for _, past in pasts)
    for index in range(slots):
        stacked = []
        for name in ("keys", "values"):
            parts = [(own, getattr(past.cache.layers[index], name)) for own, past in pasts]
            _, heads, _, width = parts[0][1].shape
            stacked.append(padded := parts[0][1].new_zeros(rows, heads, length, width))
            for own, part in parts:
                padded[own, :, length - part.shape[2] :] = part
        merged.cache.update(*stacked, index)


def cache_argument(network: Network) -> str:
    """The name under which this model's `forward` takes a cache."""
    kind: Any = type(network)
    return _cache_argument(kind)


@functools.cache
def _cache_argument(kind: Any) -> str:
    accepted = inspect.signature(kind.forward).parameters
    return next((name for name in CACHE_NAMES if name in accepted), CACHE_NAMES[0])


def attends_only(config: Any) -> bool:
    """Whether a cache holds keys and values, and no recurrent state."""
    plain = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)
    return all(type(slot) in plain for slot in caches.DynamicCache(config=config).layers)


def length_dependent_ropes(network: Network) -> list[nn.Module]:
    """The rotary embeddings that change their own frequencies by the highest position in a batch."""
    kinds = ((module, str(vars(module).get("rope_type"))) for module in network.modules())
    return [module for module, kind in kinds if "dynamic" in kind or "longrope" in kind]


def reread_after_dropped_cache(network: Network) -> None:
    """Phi-3 drops its cache where its RoPE changes. In transformers 5.17 it then reads the last token alone."""
    if length_dependent_ropes(network):
        network.prepare_inputs_for_generation = functools.partial(_generation_inputs, network)


def _generation_inputs(network: Network, input_ids: torch.Tensor, **kwargs: Any) -> Any:
    prepare = functools.partial(type(network).prepare_inputs_for_generation, network, input_ids)
    inputs = prepare(**kwargs)
    if find_cache(kwargs.values()) is not None and find_cache(inputs.values()) is None:
        return prepare(**kwargs | {"next_sequence_length": None})
    return inputs


def find_cache(values: Iterable[Any]) -> Any:
    """By type: families pass it under several names, and by position."""
    return next((value for value in values if isinstance(value, caches.Cache)), None)


def refuse_unless_dynamic(cache: Any) -> None:
    if cache is not None and (type(cache) not in (caches.DynamicCache, PublicCache) or cache.offloading):
        kind = f"{'an offloaded' if cache.offloading else 'a'} {type(cache).__name__}"
        raise InputError(f"A split model cannot use {kind}", "Leave out cache_implementation, or pass a DynamicCache.")


def count_in_absent_slots(cache: Any, indices: Iterable[int], hidden: torch.Tensor) -> None:
    """Write one number per token for the layers that run elsewhere: masks and positions are sized from any slot."""
    rows, tokens = hidden.shape[:2]
    filler = hidden.new_zeros(rows, 1, tokens, 1)
    grown = None
    for index in indices:
        if index >= len(cache.layers):
            if cache.layer_class_to_replicate is not None:
                cache.update(filler, filler, index)
            continue
        if type(slot := cache.layers[index]) is caches.DynamicLayer:
            # These are all alike, and growing each on its own would cost more than a small private layer does.
            if grown is None:
                slot.update(filler, filler)
                grown = vars(slot)
            vars(slot).update(grown)
            continue
        if isinstance(cache.layers[index], caches.CacheLayerMixin):
            cache.update(filler, filler, index)
        if isinstance(cache.layers[index], caches.LinearAttentionCacheLayerMixin):
            cache.update_conv_state(filler[..., 0], index, conv_kernel_size=1)


def _is_filled(slot: Any) -> bool:
    if isinstance(slot, caches.CacheLayerMixin):
        return bool(slot.get_seq_length())
    return isinstance(slot, caches.LinearAttentionCacheLayerMixin) and any(slot.has_previous_state.values())
