"""What a model gives for rows of tokens: the hidden states inside it, and text drawn from it, repeatably."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

import torch

from holdback.model import replay
from holdback.model.batches import Row, make_batches
from holdback.model.decoder import Decoder, decoding
from holdback.model.devices import fast_matmul
from holdback.model.internals import Network
from holdback.model.stitching import PartCache
from holdback.model.vocabulary_search import draw_tokens
from holdback.model.weights import Weights

Place = int | Literal["head"]
"""What the layer of that index gives, or what the head gets."""
Edit = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]
"""From a layer's index, its output for a batch and the batch's token ids, to what the next layer gets."""


@torch.no_grad()
def capture_states(
    weights: Weights, parts: PartCache, rows: Sequence[Row], places: Collection[Place], edit: Edit | None = None
) -> dict[Place, list[torch.Tensor]]:
    """For each place and row, [tokens, width]. One layer is in memory at a time, and none past the last place runs."""
    architecture, shell = weights.architecture, parts.shell(weights)
    batches = make_batches(rows, architecture.device)

    def by_row(states: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        found = {
            row: state[position, : len(rows[row])].clone()
            for batch, state in zip(batches, states, strict=True)
            for position, row in enumerate(batch.rows)
        }
        return [found[row] for row in range(len(rows))]

    captured: dict[Place, list[torch.Tensor]] = {}
    with fast_matmul(architecture.device):
        streams = [replay.enter(architecture, shell, batch.ids) for batch in batches]
        for index in range(max(architecture.depth if place == "head" else place + 1 for place in places)):
            layer = parts.layer(weights, index)
            for batch, stream in zip(batches, streams, strict=True):
                stream.step(index, layer)
                stream.hidden = edit(index, stream.hidden, batch.ids) if edit else stream.hidden
            if index in places:
                captured[index] = by_row([stream.hidden for stream in streams])
        if "head" in places:
            pairs = zip(batches, streams, strict=True)
            captured["head"] = by_row([replay.leave(architecture, shell, b.ids, s.hidden) for b, s in pairs])
    return captured


def sample_continuations(
    network: Network, prompts: Sequence[Row], length: int, seed: int, ends: Collection[int] = ()
) -> list[list[int]]:
    """`length` tokens after each prompt, at temperature 1. Only a token of `ends` stops one sooner, and it is kept."""
    draws = torch.rand(length, len(prompts), generator=torch.Generator().manual_seed(seed)).to(network.device)
    with decoding(network):
        decoder = Decoder(network, prompts, length, ends)
        for of_step in draws:
            if not decoder.rows:
                break
            decoder.extend(draw_tokens(decoder.next_logits().softmax(-1), of_step[decoder.rows]))
    return decoder.answers
