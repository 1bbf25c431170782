"""The check that a cut passes before it is shipped: most ways to split a model fail silently."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from holdback.core.errors import InputError, first_line
from holdback.core.words import name_layers
from holdback.model import replay
from holdback.model.internals import Network, quiet
from holdback.model.stitching import to_device
from holdback.model.weights import Weights
from holdback.ship.halves.caches import CacheHandle, cache_argument
from holdback.ship.halves.private import PrivateHalf
from holdback.ship.halves.public import public_half

_PROMPT_TOKENS = 7


def cut_of(private_layers: Sequence[int]) -> int:
    """How many layers are private. Only a prefix can be served."""
    if not private_layers:
        raise InputError("No layer is private, so there is nothing to split", "Name some, such as --private 0.")
    if tuple(private_layers) != tuple(range(len(private_layers))):
        raise InputError(
            f"A split cannot keep only {name_layers(private_layers)} private: the server would have to run them on "
            "hidden states of a customer's choosing",
            f"Keep a prefix private, such as --private 0-{max(private_layers)}.",
        )
    return len(private_layers)


@torch.no_grad()
def check_cut(weights: Weights, cut: int) -> float:
    """The largest difference in logits, split against whole, on a left-padded batch and one cached step after it.

    One layer is in memory at a time.
    """
    architecture = weights.architecture
    subject = f"{architecture.name} cannot be cut after layer {cut - 1}"
    layers = _loaded_when_called(weights)
    try:
        whole = _two_steps(_whole(weights, layers))
        split = _two_steps(_split(weights, layers, cut))
    except (MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except KeyError as error:
        raise InputError(
            f"{subject}: a public layer borrows the keys and values of a private one (shared KV)",
            "Keep fewer layers private, or all of them.",
        ) from error
    except Exception as error:  # An unusual architecture or cache fails in its own way.
        raise InputError(f"{subject} ({first_line(error)})", "Try another cut, or host the model whole.") from error
    tolerance = 1e-4 if architecture.dtype == torch.float32 else 0.05
    if not (split - whole).norm() <= tolerance * whole.norm():
        raise InputError(
            f"{subject}: its layers pass on more than the hidden state, so the halves give other logits",
            "Try another cut, or host the model whole.",
        )
    return float((split - whole).abs().max())


def placed_shell(weights: Weights) -> Network:
    shell = weights.shell()
    to_device(shell, weights.architecture)
    return shell


def placed_layer(weights: Weights, index: int) -> nn.Module:
    return weights.layer(index).to(weights.architecture.device)


def _loaded_when_called(weights: Weights) -> list[nn.Module]:
    def run_layer(index: int, hidden: torch.Tensor, call: replay.Call) -> Any:
        return placed_layer(weights, index)(hidden, *call[0], **call[1])

    outlines = weights.architecture.layers(weights.architecture.outline)
    return [replay.LayerProxy(index, outline, run_layer) for index, outline in enumerate(outlines)]


def _whole(weights: Weights, layers: Sequence[nn.Module]) -> Network:
    network = placed_shell(weights)
    for index, layer in enumerate(layers):
        weights.architecture.layers(network)[index] = layer
    return network


def _split(weights: Weights, layers: Sequence[nn.Module], cut: int) -> Network:
    private = PrivateHalf(weights.architecture, placed_shell(weights), layers[:cut])
    past = private.new_cache()

    def boundary(transcript: torch.Tensor, new: int, conversation: CacheHandle | None) -> torch.Tensor:
        return private.run(transcript[:, -new:], past if conversation else None)

    return public_half(weights.architecture, placed_shell(weights), cut, layers[cut:], boundary)


def _two_steps(network: Network) -> torch.Tensor:
    embedding = network.get_input_embeddings().weight
    ids = torch.randint(len(embedding), (2, _PROMPT_TOKENS + 1), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(_PROMPT_TOKENS + 1) >= torch.tensor([[0], [3]])).long()
    ids, mask = ids.to(embedding.device), mask.to(embedding.device)
    carried: dict[str, Any] = {}
    logits = []
    for length in (_PROMPT_TOKENS, _PROMPT_TOKENS + 1):
        seen = mask[:, :length]
        if "position_ids" in inspect.signature(network.forward).parameters:
            carried["position_ids"] = (seen.cumsum(1) - 1).clamp(min=0)
        cached = carried.get(cache_argument(network)) is not None
        with quiet():
            inputs = network.prepare_inputs_for_generation(
                ids[:, :length],
                attention_mask=seen,
                next_sequence_length=1 if cached else None,
                is_first_iteration=not cached,
                use_cache=True,
                **carried,
            )
            output = network(**inputs)
        carried[cache_argument(network)] = output.get(cache_argument(network))
        logits.append(output.logits[:, -1].float())
    return torch.stack(logits)
