"""The first layers of a model, run by the model's own `forward` up to the cut."""

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.devices import fast_matmul
from holdback.model.internals import Network, quiet
from holdback.ship.halves import caches
from holdback.ship.halves import caches as transcripts
from holdback.ship.halves.caches import ID, MASK, POSITION, PrivateCache

_MIN_FAST_TOKENS = 64
"""Below this, intercepting every operation costs more than the faster products save."""


class Step(NamedTuple):
    """New tokens, and the cache that they are added to, if one is kept."""

    tokens: torch.Tensor
    past: PrivateCache | None = None

    @property
    def past_length(self) -> int:
        return 0 if self.past is None else self.past.length

    @property
    def whole(self) -> torch.Tensor:
        if self.past is None or self.past.transcript is None:
            return self.tokens
        return torch.cat([self.past.transcript, self.tokens], 1)


class _ReachedCut(Exception):
    """Its argument is the states."""


class PrivateHalf:
    """It takes over `shell`. Several threads may run it at once, each with its own caches."""

    def __init__(self, architecture: Architecture, shell: Network, layers: Iterable[nn.Module]) -> None:
        self.architecture, self.network = architecture, shell
        self._layers = list(layers)
        slots = architecture.layers(shell)
        for index in range(len(self._layers)):
            slots[index] = replay.LayerProxy(index, slots[index], self._run_layer)
        self._takes_positions = "position_ids" in inspect.signature(shell.forward).parameters
        # These change themselves as they run, and a model's own code may.
        is_own_code = not type(shell).__module__.startswith("transformers.")
        self._stateful = [shell] if is_own_code else caches.length_dependent_ropes(shell)
        for module in self._stateful:
            module.forward = _one_at_a_time(module.forward)

    def new_cache(self) -> PrivateCache:
        return self._empty_cache.empty_copy()

    @functools.cached_property
    def _empty_cache(self) -> PrivateCache:
        return PrivateCache(self.network.config)

    @torch.no_grad()
    def run(self, transcript: torch.Tensor, past: PrivateCache | None = None) -> torch.Tensor:
        """The states that the last private layer gives for these tokens, which are added to `past`."""
        whole = Step(transcript, past).whole
        states = self._states(transcript, whole, past)
        self._record(past, whole, states)
        return states

    @torch.no_grad()
    def run_together(self, steps: Sequence[Step]) -> list[torch.Tensor]:
        """As `run` on each, in one pass. Pasts are padded on the left and new tokens on the right.

        Only for a half that `batches`, and steps that `can_batch`.
        """
        before, cut = max(step.past_length for step in steps), len(self._layers)
        starts = [0, *itertools.accumulate(len(step.tokens) for step in steps)]
        rows, wholes = [*itertools.starmap(slice, itertools.pairwise(starts))], [step.whole for step in steps]
        padded = transcripts.stack(wholes, [before - step.past_length for step in steps])
        merged = self.new_cache()
        if before:
            pasts = [(own, past) for own, (_, past) in zip(rows, steps, strict=True) if past and past.length]
            caches.merge_slots(merged, pasts, len(padded), cut)
            filler = merged.cache.layers[0].keys[:, 0]
            caches.count_in_absent_slots(merged.cache, range(cut, self.architecture.depth), filler)
        states, found = self._states(padded[:, before:], padded, merged), []
        for own, whole, (tokens, past) in zip(rows, wholes, steps, strict=True):
            found.append(states[own, : tokens.shape[1]])
            new = (own, slice(None), slice(before, before + tokens.shape[1]))
            if past is not None:
                for index, slot in enumerate(merged.cache.layers[:cut]):
                    past.cache.update(slot.keys[new], slot.values[new], index)
            self._record(past, whole, found[-1])
        return found

    @functools.cached_property
    def batches(self) -> bool:
        """Whether `run_together` gives what `run` does. It is tried, as families place tokens in their own ways."""
        if self._stateful:
            return False
        try:
            alone, together = self._two_probing_steps(together=False), self._two_probing_steps(together=True)
        except Exception:  # A recurrent state, or a cache of the model's own, fails in its own way.
            return False
        tolerance = 1e-4 if self.architecture.dtype == torch.float32 else 0.02
        return all((one - other).norm() <= tolerance * one.norm() for one, other in zip(alone, together, strict=True))

    def _two_probing_steps(self, *, together: bool) -> list[torch.Tensor]:
        random, steps, found = torch.Generator().manual_seed(0), [], []

        def drawn(count: int) -> torch.Tensor:
            return torch.randint(self.architecture.vocabulary_size, (2, count), generator=random)

        for length in (0, 3, 20):
            steps.append(Step(transcripts.transcribe(drawn(1 + length % 2)), past := self.new_cache()))
            if length:
                self.run(transcripts.transcribe(drawn(length)), past)
        found += self.run_together(steps) if together else [self.run(*step) for step in steps]
        found += [self.run(*step) for step in steps]
        return [states.float() for states in found]

    def _states(self, new: torch.Tensor, whole: torch.Tensor, past: PrivateCache | None) -> torch.Tensor:
        device = self.architecture.device
        try:
            with quiet(), fast_matmul(device) if new[..., ID].numel() >= _MIN_FAST_TOKENS else nullcontext():
                self.network(**self._arguments(new.to(device), whole.to(device), past))
        except _ReachedCut as reached:
            states: torch.Tensor = reached.args[0]
        return states

    def _record(self, past: PrivateCache | None, whole: torch.Tensor, states: torch.Tensor) -> None:
        if past is not None:
            caches.count_in_absent_slots(past.cache, range(len(self._layers), self.architecture.depth), states)
            past.transcript = whole

    def _arguments(self, new: torch.Tensor, whole: torch.Tensor, past: PrivateCache | None) -> dict[str, Any]:
        arguments = {"input_ids": new[..., ID].long(), "use_cache": past is not None}
        # Attention masks the past as well; a recurrent model takes a mask for the new tokens alone.
        masked = new if past is not None and past.is_recurrent else whole
        if transcripts.is_given(masked, MASK):
            arguments["attention_mask"] = transcripts.is_token(masked).long()
        if transcripts.is_given(new, POSITION) and self._takes_positions:
            arguments["position_ids"] = new[..., POSITION].long()
        if past is not None:
            arguments[caches.cache_argument(self.network)] = past.cache
        return arguments

    def _run_layer(self, index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
        output = self._layers[index](hidden, *call[0], **call[1])
        if index < len(self._layers) - 1:
            return output
        raise _ReachedCut(replay.hidden_of(output))


def can_batch(step: Step) -> bool:
    """Whether more padding, and positions that are spelt out, leave the step's meaning as it is."""
    new = step.tokens.numpy()
    if not new[..., MASK].all():
        return False
    if (positions := new[..., POSITION]).min() >= 0:
        # Positions that start again may mean packed rows, which a mask would run together.
        return bool((positions[:, 1:] == positions[:, :-1] + 1).all())
    # Families differ in whether their default positions count padding.
    return step.past is None or step.past.transcript is None or bool(step.past.transcript.numpy()[..., MASK].all())


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    lock = threading.Lock()

    @functools.wraps(function)
    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return function(*args, **kwargs)

    return locked
