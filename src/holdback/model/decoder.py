"""Writing a batch of answers a token at a time, with less waste than `generate`.

A row leaves the batch when its answer ends. Where the cache holds only keys and values, prompts are also read with
little padding, what they all begin with is read once, and the cache is written in place.
"""

import inspect
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from holdback.model.batches import Row, make_batches
from holdback.model.devices import fast_matmul
from holdback.model.internals import Network, quiet
from holdback.model.padded_attention import skipping_padding

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""It differs between families, and between versions of transformers."""


@contextmanager
def decoding(network: Network) -> Iterator[None]:
    """What a `Decoder` runs in."""
    is_on_cpu = network.device.type == "cpu"
    with torch.inference_mode(), quiet(), ExitStack() as kernels:
        if is_on_cpu:
            kernels.enter_context(skipping_padding())
        # On a CPU it slows every small operation, and packing leaves it only the products of stacked experts.
        if not is_on_cpu or any(parameter.ndim > 2 for parameter in network.parameters()):
            kernels.enter_context(fast_matmul(network.device))
        yield


class Decoder:
    """Call `next_logits` and `extend` in turn, within `decoding`, until `rows` is empty."""

    def __init__(self, network: Network, prompts: Sequence[Row], length: int, ends: Collection[int] = ()) -> None:
        """An answer ends with a token of `ends`, or at `length` tokens."""
        longest_first = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        self.rows = longest_first if length else []
        """For each row of the next logits, the number of its prompt."""
        self.answers: list[list[int]] = [[] for _ in prompts]
        self._network = network
        self._length = length
        self._ends = ends
        self._accepted = inspect.signature(network.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._accepted), None)

        prompts = [prompts[row] for row in longest_first]
        longest = len(prompts[0])
        device = network.device
        padding = [longest - len(prompt) for prompt in prompts]
        self._mask = (torch.arange(longest, device=device) >= torch.tensor(padding, device=device)[:, None]).long()
        self._unread = torch.tensor([[0] * (longest - len(each)) + list(each) for each in prompts], device=device)
        _, probe = self._run(torch.zeros(1, 1, dtype=torch.long, device=device), None)
        layers = getattr(probe, "layers", ())
        self._is_recurrent = probe is not None and not any(isinstance(layer, CacheLayerMixin) for layer in layers)
        self._cache: Any = None
        if _is_plain(probe):
            self._cache = self._read_prompts([tuple(prompt[:-1]) for prompt in prompts], layers)
            self._unread = self._unread[:, -1:]

    def next_logits(self) -> torch.Tensor:
        """[rows, vocabulary], in float32."""
        new = self._unread.shape[1]
        # A pure state-space model keeps no earlier keys, so it masks only its new inputs.
        inputs = {"attention_mask": self._mask[:, -new:] if self._is_recurrent else self._mask}
        if "position_ids" in self._accepted:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        logits, self._cache = self._run(self._unread, self._cache, **inputs)
        return logits

    def extend(self, tokens: torch.Tensor) -> None:
        """Add a token to each row, and drop the rows that have ended."""
        goes_on = []
        for row, token in zip(self.rows, tokens.tolist(), strict=True):
            self.answers[row].append(token)
            goes_on.append(token not in self._ends and len(self.answers[row]) < self._length)
        kept = _with_fewest_moves(goes_on)
        self.rows = [self.rows[place] for place in kept]
        if not kept:
            return
        places = torch.tensor(kept, device=tokens.device)
        added = tokens[places, None]
        self._mask = torch.cat([self._mask[places], torch.ones_like(added)], 1)
        if self._cache is None:
            self._unread = torch.cat([self._unread[places], added], 1)
            return
        self._unread = added
        if len(kept) < len(tokens):
            self._cache.reorder_cache(places)

    def _run(self, ids: torch.Tensor, cache: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """The last logits, and the cache if the model has one."""
        if "logits_to_keep" in self._accepted:
            inputs["logits_to_keep"] = 1
        if self._cache_name:
            inputs.update({self._cache_name: cache, "use_cache": True})
        output = self._network(input_ids=ids, **inputs)
        return output.logits[:, -1].float(), next((output[name] for name in CACHE_NAMES if name in output), None)

    def _read_prompts(self, prompts: Sequence[tuple[int, ...]], like: Sequence[Any]) -> Any:
        """A cache of these tokens, padded on the left, with the shapes of the cache layers in `like`."""
        device = self._network.device
        longest = max(map(len, prompts))
        slots = [_InPlaceLayer(layer, len(prompts), longest, longest + self._length) for layer in like]

        shared = os.path.commonprefix(list(prompts))  # noqa: RUF071 (of tokens, not of paths)
        of_shared = [DynamicLayer() for _ in slots]
        if shared:
            self._run(torch.tensor([shared], device=device), _cache_of(of_shared))

        rows_by_rest: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows_by_rest.setdefault(prompt[len(shared) :], []).append(row)
        if shared and () in rows_by_rest:
            for slot, layer in zip(slots, of_shared, strict=True):
                slot.fill(rows_by_rest[()], layer.keys[0], layer.values[0])

        rests = [rest for rest in rows_by_rest if rest]
        for batch in make_batches(rests, device):
            layers = [_repeated(layer, len(batch.rows)) for layer in of_shared]
            self._run(batch.ids, _cache_of(layers))
            for place, number in enumerate(batch.rows):
                rows = rows_by_rest[rests[number]]
                end = len(shared) + len(rests[number])
                for slot, layer in zip(slots, layers, strict=True):
                    slot.fill(rows, layer.keys[place, :, :end], layer.values[place, :, :end])
        return _cache_of(slots)


def _with_fewest_moves(goes_on: Sequence[bool]) -> list[int]:
    """The places of the rows that go on, in an order where the last of them fill the gaps."""
    count = sum(goes_on)
    late = [place for place in range(count, len(goes_on)) if goes_on[place]]
    return [place if goes_on[place] else late.pop() for place in range(count)]


def _is_plain(cache: Any) -> bool:
    """A sliding window counts, since the mask applies it too."""
    if type(cache) is not DynamicCache or not cache.layers:
        return False
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    return all(type(layer) in kinds and layer.is_initialized and layer.keys.ndim == 4 for layer in cache.layers)


def _cache_of(layers: Sequence[Any]) -> Any:
    cache = DynamicCache()
    cache.layers = list(layers)
    return cache


def _repeated(layer: Any, rows: int) -> Any:
    copy = DynamicLayer()
    if layer.is_initialized:
        copy.update(layer.keys.expand(rows, -1, -1, -1), layer.values.expand(rows, -1, -1, -1))
    return copy


class _InPlaceLayer(DynamicLayer):  # type: ignore[misc]
    """One layer's keys and values, with room for whole answers. transformers' own copies them all at each token."""

    def __init__(self, like: Any, rows: int, used: int, room: int) -> None:
        super().__init__()
        self.lazy_initialization(like.keys, like.values)
        self._buffers = [each.new_empty(rows, each.shape[1], room, each.shape[3]) for each in (like.keys, like.values)]
        self._show(rows, used)
        # Padding is masked, which would not hide a NaN.
        self.keys.zero_()
        self.values.zero_()

    def fill(self, rows: Sequence[int], keys: torch.Tensor, values: torch.Tensor) -> None:
        """Give these rows one prompt, whose keys and values are [heads, tokens, width]."""
        self.keys[rows, :, -keys.shape[1] :] = keys
        self.values[rows, :, -values.shape[1] :] = values

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        used = self.keys.shape[2]
        self._show(len(keys), used + keys.shape[2])
        self.keys[:, :, used:] = keys
        self.values[:, :, used:] = values
        return self.keys, self.values

    def reorder_cache(self, places: torch.Tensor) -> None:
        places = places.to(self.keys.device)
        moved = (places != torch.arange(len(places), device=places.device)).nonzero()[:, 0]
        self.keys[moved] = self.keys[places[moved]]
        self.values[moved] = self.values[places[moved]]
        self._show(len(places), self.keys.shape[2])

    def _show(self, rows: int, used: int) -> None:
        self.keys: torch.Tensor = self._buffers[0][:rows, :, :used]
        self.values: torch.Tensor = self._buffers[1][:rows, :, :used]
