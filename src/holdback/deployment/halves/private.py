"""The first layers of a model, run by the model's own `forward` up to the cut."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn

from holdback.deployment.halves import transcripts
from holdback.deployment.halves.caches import PrivateCache, count_in_absent_slots
from holdback.deployment.halves.transcripts import ID, MASK, POSITION
from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.internals import Network, quiet
from holdback.model.matmul import fast_matmul

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_LEAST_FAST_TOKENS = 64
"""Below this, intercepting every operation costs more than the faster products save."""


class _ReachedCut(Exception):
    pass


class PrivateHalf:
    """It takes over `shell`. For one thread at a time."""

    def __init__(self, architecture: Architecture, shell: Network, layers: Iterable[nn.Module]) -> None:
        self.architecture, self._network = architecture, shell
        self._layers = list(layers)
        self._states: torch.Tensor | None = None
        slots = architecture.layers(shell)
        for index in range(len(self._layers)):
            slots[index] = replay.LayerProxy(index, slots[index], self._run_layer)
        self._takes_positions = "position_ids" in inspect.signature(shell.forward).parameters
        self._cache_argument = cache_argument(shell)

    def new_cache(self) -> PrivateCache:
        return PrivateCache(self._network.config)

    @torch.no_grad()
    def run(self, transcript: torch.Tensor, past: PrivateCache | None = None) -> torch.Tensor:
        """The states that the last private layer gives for these tokens, which are added to `past`."""
        whole = transcript if past is None or past.transcript is None else torch.cat([past.transcript, transcript], 1)
        device = self.architecture.device
        many = transcript[..., ID].numel() >= _LEAST_FAST_TOKENS
        with suppress(_ReachedCut), quiet(), fast_matmul(device) if many else nullcontext():
            self._network(**self._arguments(transcript.to(device), whole.to(device), past))
        states, self._states = self._states, None
        assert states is not None
        if past is not None:
            count_in_absent_slots(past.cache, range(len(self._layers), self.architecture.depth), states)
            past.transcript = whole
        return states

    def _arguments(self, new: torch.Tensor, whole: torch.Tensor, past: PrivateCache | None) -> dict[str, Any]:
        arguments = {"input_ids": new[..., ID].long(), "use_cache": past is not None}
        # Attention masks the past as well; a recurrent model takes a mask for the new tokens alone.
        masked = new if past is not None and past.is_recurrent else whole
        if transcripts.is_given(masked, MASK):
            arguments["attention_mask"] = transcripts.is_token(masked).long()
        if transcripts.is_given(new, POSITION) and self._takes_positions:
            arguments["position_ids"] = new[..., POSITION].long()
        if past is not None:
            arguments[self._cache_argument] = past.cache
        return arguments

    def _run_layer(self, index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
        output = self._layers[index](hidden, *call[0], **call[1])
        if index < len(self._layers) - 1:
            return output
        self._states = replay.hidden_of(output)
        raise _ReachedCut


def cache_argument(network: Network) -> str:
    """The name under which this model's `forward` takes a cache."""
    accepted = inspect.signature(type(network).forward).parameters
    return next((name for name in _CACHE_NAMES if name in accepted), _CACHE_NAMES[0])
