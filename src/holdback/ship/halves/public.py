"""An ordinary transformers model whose first layers run somewhere else.

The list of layers keeps its length and the config is untouched. Hooks note the token ids, mask and positions on
their way in; the first proxy exchanges them for the states at the cut, and the others hand those on.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from holdback.core.errors import InputError
from holdback.model import replay
from holdback.model.architecture import UNSUPPORTED_FIX, Architecture
from holdback.model.internals import Network
from holdback.ship.halves import caches
from holdback.ship.halves.caches import (
    CacheHandle,
    PublicCache,
    count_in_absent_slots,
    find_cache,
    refuse_unless_dynamic,
    reread_after_dropped_cache,
)

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "cache_position", "labels", "logits_to_keep"}
_IDS_FIX = "The private layers take input_ids, a two-dimensional attention_mask and position_ids, and nothing else."


class PrivateLayersCall(Protocol):
    def __call__(self, transcript: torch.Tensor, new: int, conversation: CacheHandle | None) -> torch.Tensor:
        """The states at the cut for the last `new` tokens. Without a conversation, all are new."""


class _Inputs(NamedTuple):
    transcript: torch.Tensor
    mask: torch.Tensor | None


_inputs: ContextVar[_Inputs | None] = ContextVar("inputs", default=None)


def public_half(
    architecture: Architecture, shell: Network, cut: int, layers: Iterable[nn.Module], boundary: PrivateLayersCall
) -> Network:
    """Fill `shell` with proxies up to `cut`, and with `layers` from there on."""
    architecture.layer_outputs = _probe_layer_outputs(architecture, shell)
    absent = _AbsentLayers(cut, architecture.layer_outputs, architecture.vocabulary_size, boundary)
    slots = architecture.layers(shell)
    for index in range(cut):
        slots[index] = replay.LayerProxy(index, slots[index], absent.run_proxy)
    for index, layer in enumerate(layers, cut):
        slots[index] = layer
    # Wrappers such as PEFT's call `forward` directly, which skips the outermost hook.
    steps = architecture.layers_path.split(".")
    for end in range(len(steps)):
        module = shell.get_submodule(".".join(steps[:end]))
        module.register_forward_pre_hook(absent.note_inputs, with_kwargs=True)
        module.register_forward_hook(_forget_inputs, always_call=True)
    reread_after_dropped_cache(shell)
    return shell


class _AbsentLayers:
    def __init__(self, cut: int, outputs: int | None, vocabulary_size: int, boundary: PrivateLayersCall) -> None:
        self._cut, self._outputs, self._vocabulary_size, self._boundary = cut, outputs, vocabulary_size, boundary

    def note_inputs(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = _parameter_names(type(module).forward)
        given = dict(zip(names, args, strict=False)) | kwargs
        refuse_unless_dynamic(find_cache(given.values()))
        ids: Any = given.get("input_ids")
        if ids is None and _inputs.get() is not None:
            return  # A module further out has embedded the ids.
        for name in names:
            if name not in _UNDERSTOOD and isinstance(given.get(name), torch.Tensor):
                raise InputError(f"A split model cannot take {name}", _IDS_FIX)
        mask, positions = given.get("attention_mask"), given.get("position_ids") if "position_ids" in names else None
        for name, value in (("input_ids", ids), ("attention_mask", mask), ("position_ids", positions)):
            if (value is not None or name == "input_ids") and getattr(value, "ndim", None) != 2:
                raise InputError(f"A split model needs {name} as [rows, tokens]", _IDS_FIX)
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < self._vocabulary_size:
            raise InputError(
                f"A token id is outside 0 to {self._vocabulary_size - 1}",
                "Use the bundle's own tokenizer: the private layers cannot learn added tokens.",
            )
        _inputs.set(_Inputs(caches.transcribe(ids, mask, positions), mask))

    def run_proxy(self, index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
        if index == 0:
            hidden = self._fetch(hidden, find_cache([*call[0], *call[1].values()]))
        return hidden if self._outputs is None else (hidden, *[None] * (self._outputs - 1))

    def _fetch(self, hidden: torch.Tensor, cache: Any) -> torch.Tensor:
        if (inputs := _inputs.get()) is None:
            raise InputError("A private layer was called on its own", "Call the model, with input_ids.")
        transcript, new = inputs.transcript, inputs.transcript.shape[1]
        if cache is None:
            states = self._boundary(transcript, new, None)
        else:
            refuse_unless_dynamic(cache)
            cache = PublicCache.adopt(cache)
            transcript = _continued(cache.transcript, inputs)
            states = self._boundary(transcript, new, cache.conversation)
            cache.transcript = transcript
            count_in_absent_slots(cache, range(self._cut), hidden)
        if states.shape != hidden.shape:
            raise InputError(
                f"The private layers gave states of shape {list(states.shape)}, not {list(hidden.shape)}",
                "Use the two halves of one split.",
            )
        # Reentrant gradient checkpointing trains nothing unless its input asks for a gradient.
        return states.to(hidden).detach().requires_grad_(hidden.requires_grad)


def _continued(past: torch.Tensor | None, inputs: _Inputs) -> torch.Tensor:
    new, mask = inputs
    whole = new if past is None or not past.shape[1] else torch.cat([past, new], dim=1)
    # A recurrent model takes a mask for the new tokens alone.
    if mask is None or mask.shape == new.shape[:2] or torch.equal(mask.cpu() != 0, caches.is_token(whole)):
        return whole
    raise InputError(
        "A split model cannot change the attention_mask of tokens that are in the cache, nor mask any that are not",
        "Start a new cache, with all of the tokens.",
    )


def _forget_inputs(*_: Any) -> None:
    _inputs.set(None)


@functools.cache
def _parameter_names(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


@torch.no_grad()
def _probe_layer_outputs(architecture: Architecture, shell: Network) -> int | None:
    """What the model's loop expects of a layer, found without one: a bare tensor, or a tuple of some length."""
    ids = torch.zeros(1, 3, dtype=torch.long, device=shell.get_input_embeddings().weight.device)

    def hand_on(_index: int, hidden: torch.Tensor, _call: replay.Call) -> Any:
        if hidden.shape[:2] != ids.shape:
            raise ValueError
        return replay.as_layer_output(architecture, hidden)

    for architecture.layer_outputs in (None, 2, 3, 4):
        wrong_guess = suppress(ValueError, IndexError, TypeError, AttributeError, RuntimeError)
        with wrong_guess, replay.with_proxies(architecture, shell, hand_on):
            if replay.head_input(shell, ids).shape[:2] == ids.shape:
                return architecture.layer_outputs
    raise InputError(f"The layers of {architecture.name} do not pass on one state per token", UNSUPPORTED_FIX)
